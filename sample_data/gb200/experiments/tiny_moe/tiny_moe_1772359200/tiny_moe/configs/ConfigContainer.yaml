# SIMULATED by tracekit's sample generator: these are no hardware results.
_target_: megatron.bridge.training.config.ConfigContainer
dataset:
  _target_: megatron.bridge.training.config.MockGPTDatasetConfig
  sequence_length: 8192
ddp:
  _target_: megatron.bridge.training.config.DistributedDataParallelConfig
  grad_reduce_in_fp32: true
  overlap_grad_reduce: true
  overlap_param_gather: true
  use_distributed_optimizer: true
logger:
  _target_: megatron.bridge.training.config.LoggerConfig
  log_interval: 1
  log_memory_to_tensorboard: true
  log_throughput_to_tensorboard: true
  log_timers_to_tensorboard: true
  tensorboard_dir: /nemo_run/tb_logs
  tensorboard_log_interval: 1
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  bf16: true
  context_parallel_size: 1
  expert_model_parallel_size: 4
  expert_tensor_parallel_size: 1
  ffn_hidden_size: 8192
  gated_linear_unit: true
  hidden_size: 4096
  kv_channels: 128
  moe_ffn_hidden_size: 8192
  moe_grouped_gemm: true
  moe_layer_freq: 1
  moe_router_topk: 2
  moe_shared_expert_intermediate_size: null
  moe_token_dispatcher_type: alltoall
  normalization: RMSNorm
  num_attention_heads: 32
  num_layers: 4
  num_moe_experts: 16
  num_query_groups: 8
  params_dtype:
    _call_: false
    _target_: torch.bfloat16
  pipeline_model_parallel_size: 1
  position_embedding_type: rope
  seq_length: 8192
  sequence_parallel: true
  share_embeddings_and_output_weights: false
  tensor_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: null
  vocab_size: 32768
profiling:
  _target_: megatron.bridge.training.config.ProfilingConfig
  profile_ranks:
  - 0
  - 1
  - 2
  - 3
  - 4
  - 5
  - 6
  - 7
  profile_step_end: 50
  profile_step_start: 45
  record_shapes: true
  use_nsys_profiler: false
  use_pytorch_profiler: true
simulated: true
train:
  _target_: megatron.bridge.training.config.TrainingConfig
  global_batch_size: 4
  micro_batch_size: 1
  train_iters: 100
