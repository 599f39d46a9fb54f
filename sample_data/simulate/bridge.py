"""The run directory that CloudAI leaves for a Megatron-Bridge test."""

from pathlib import Path

from . import job
from .iterations import Iteration, tflops_per_gpu
from .kineto import write_traces
from .simulation import Simulation

TEST_RUN = """\
# {notice}
name = "{name}"
nnodes = {nodes}
nodes = []
output_path = "results/{name}/0"
iterations = 1
current_iteration = 0
step = 0

[test_definition]
name = "{name}"
description = "A small MoE transformer on GB200 (simulated)"
test_template_name = "MegatronBridge"

[test_definition.cmd_args]
gpu_type = "gb200"
num_gpus = {gpus}
gpus_per_node = {gpus_per_node}
model_family_name = "gpt"
model_recipe_name = "{name}"
compute_dtype = "bf16"
max_steps = {iterations}
enable_nsys = false
pytorch_profiler = true
profiling_start_step = {steps.start}
profiling_stop_step = {steps.stop}

[test_definition.extra_cmd_args]

[test_definition.extra_env_vars]
"""


def config(sim: Simulation) -> dict[str, object]:
    def section(target: str, **settings: object) -> dict[str, object]:
        return {"_target_": f"megatron.bridge.{target}", **settings}

    return section(
        "training.config.ConfigContainer",
        simulated=True,
        dataset=section("training.config.MockGPTDatasetConfig", sequence_length=job.SEQUENCE),
        ddp=section(
            "training.config.DistributedDataParallelConfig",
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=sim.conditions.overlap,
            overlap_param_gather=sim.conditions.overlap,
            use_distributed_optimizer=True,
        ),
        logger=section(
            "training.config.LoggerConfig",
            log_interval=1,
            log_memory_to_tensorboard=True,
            log_throughput_to_tensorboard=True,
            log_timers_to_tensorboard=True,
            tensorboard_dir="/nemo_run/tb_logs",
            tensorboard_log_interval=1,
        ),
        model=section(
            "models.gpt_provider.GPTModelProvider",
            **job.MODEL_SETTINGS,
            gated_linear_unit=True,
            num_moe_experts=job.EXPERTS,
            params_dtype={"_call_": False, "_target_": "torch.bfloat16"},
            share_embeddings_and_output_weights=False,
            vocab_size=job.VOCABULARY,
        ),
        profiling=section(
            "training.config.ProfilingConfig",
            profile_ranks=list(range(job.WORLD)),
            profile_step_end=sim.steps.stop,
            profile_step_start=sim.steps.start,
            record_shapes=True,
            use_nsys_profiler=False,
            use_pytorch_profiler=True,
        ),
        train=section(
            "training.config.TrainingConfig",
            global_batch_size=job.GLOBAL_BATCH,
            micro_batch_size=1,
            train_iters=job.ITERATIONS,
        ),
    )


def scalars(iteration: Iteration) -> list[tuple[str, float, int]]:
    """Tag, value and step of all that an iteration sends to TensorBoard."""
    twinned = {
        "learning-rate": iteration.learning_rate,
        "batch-size": job.GLOBAL_BATCH,
        "lm loss": iteration.loss,
        "grad-norm": iteration.grad_norm,
    }
    memory = {
        "reserved": job.RESERVED_BYTES,
        "allocated": job.STATIC_BYTES,
        "max-reserved": job.RESERVED_BYTES,
        "max-allocated": job.PEAK_BYTES,
    }
    values = {
        **twinned,
        **{f"memory/mem-{key}-gigabytes": float(f"{n / 1e9:.5g}") for key, n in memory.items()},
        "iteration-time": iteration.ms / 1000,
        "throughput/tflops/device": tflops_per_gpu(iteration.ms),
        "throughput/tflops": tflops_per_gpu(iteration.ms) * job.WORLD,
    }
    samples = iteration.number * job.GLOBAL_BATCH
    return [(tag, value, iteration.number) for tag, value in values.items()] + [
        (f"{tag} vs samples", value, samples) for tag, value in twinned.items()
    ]


def write_event_file(sim: Simulation, folder: Path) -> None:
    # Imported here, so that writing traces needs only the standard library.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    started = job.STARTED.timestamp()
    label = {
        "tag": "simulated/text_summary",
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {
            "dtype": "DT_STRING",
            "tensor_shape": {"dim": [{"size": 1}]},
            "string_val": [b"True"],
        },
    }
    events = [
        Event(wall_time=started, file_version="brain.Event:2"),
        Event(wall_time=started, summary={"value": [label]}),
    ]
    for iteration in sim.iterations:
        for tag, value, step in scalars(iteration):
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            events.append(Event(wall_time=iteration.ended.timestamp(), step=step, summary=summary))
    with (folder / f"events.out.tfevents.{started:.0f}.simulated.4107.0").open("wb") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())


def write_bridge_run(sim: Simulation, folder: Path) -> None:
    import yaml

    task = (
        folder / "experiments" / job.NAME / f"{job.NAME}_{job.STARTED.timestamp():.0f}" / job.NAME
    )
    write_traces(sim, task / "torch_profile")
    for name in ("tb_logs", "configs"):
        (task / name).mkdir(exist_ok=True)
    write_event_file(sim, task / "tb_logs")
    settings = yaml.safe_dump(config(sim))
    (task / "configs" / "ConfigContainer.yaml").write_text(f"# {job.NOTICE}\n{settings}")
    (folder / "test-run.toml").write_text(
        TEST_RUN.format(
            notice=job.NOTICE,
            name=job.NAME,
            nodes=job.WORLD // sim.vendor.gpus_per_node,
            gpus=job.WORLD,
            gpus_per_node=sim.vendor.gpus_per_node,
            iterations=job.ITERATIONS,
            steps=sim.steps,
        )
    )
    lines = [job.NOTICE]
    for iteration in sim.iterations:
        seconds, tflops = iteration.ms / 1000, tflops_per_gpu(iteration.ms)
        lines.append(f"Step Time : {seconds:.2f}s GPU utilization: {tflops:.1f}MODEL_TFLOP/s/GPU")
        lines.append(" " + iteration.line("%Y-%m-%d %H:%M:%S", f"{iteration.ms:.1f}"))
    (task / f"log-{job.NAME}_1001_0.out").write_text("\n".join(lines) + "\n")
