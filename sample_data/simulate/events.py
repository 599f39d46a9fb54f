"""Turns a rank's records into Kineto events.

Events are formatted as text, which is fast and keeps timestamps exact to the nanosecond.
"""

from functools import cache
from itertools import count

from . import job
from .arguments import collective_fields, device_fields, fields, input_fields, launch_call
from .engine import Record
from .program import BF16, Allocate, Collective, Launch, Range, Wait
from .vendors import Vendor

BASE_NS = 1_767_189_312 * 10**9
ANNOTATIONS = {
    "_allgather_base": "nccl:_all_gather_base",
    "_reduce_scatter_base": "nccl:_reduce_scatter_base",
    "allreduce": "nccl:all_reduce",
    "all_to_allv": "nccl:all_to_all",
}


def micros(ns: int) -> str:
    digits = str(ns).zfill(4)
    return f"{digits[:-3]}.{digits[-3:]}"


class RankEvents:
    def __init__(self, vendor: Vendor, rank: int, began_ns: int) -> None:
        self.vendor, self.rank, self.offset = vendor, rank, began_ns - BASE_NS
        self.api = "hip" if vendor.rocm else "cuda"
        self.pid = 4100 + rank
        self.local_rank = rank % vendor.gpus_per_node
        self.device = self.local_rank + (2 if vendor.rocm else 0)
        self.threads = self.row(self.pid, self.pid), self.row(self.pid, self.pid + 300)
        self.external_ids, self.correlations = count(1), count(5001)
        self.allocated = job.STATIC_BYTES
        self.host: list[str] = []
        self.gpu: list[str] = []
        self.annotated: dict[int, list] = {}  # By a record's id(): name, external id, GPU records.
        self.inputs = cache(lambda work: input_fields(work.inputs))
        self.collective_fields = cache(lambda call: collective_fields(call, rank))
        self.device_fields, self.launch_call = cache(device_fields), cache(launch_call)

    @staticmethod
    def row(pid: int, tid: int) -> str:
        return f'"pid": {pid}, "tid": {tid}'

    def span(self, cat: str, name: str, row: str, start: int, end: int, args: str) -> str:
        return (
            f'  {{\n    "ph": "X", "cat": "{cat}", "name": "{name}", {row},\n'
            f'    "ts": {micros(start + self.offset)}, "dur": {micros(end - start)},\n'
            f'    "args": {{\n      {args}\n    }}\n  }}'
        )

    def point(self, keys: str, row: str, time: int) -> str:
        return f'  {{\n    {keys}, {row}, "ts": {micros(time + self.offset)}\n  }}'

    def op(self, record: Record, cat: str, name: str, args: str = "", inset: int = 0) -> int:
        external = next(self.external_ids)
        start, end = record.host_start + inset, record.host_end - inset // 10
        args = f'"External id": {external}, "Record function id": 0{args}'
        self.host.append(self.span(cat, name, self.threads[record.autograd], start, end, args))
        return external

    def call(self, record: Record, cat: str, name: str, external: int, start: int, end: int) -> int:
        correlation = next(self.correlations)
        args = f'"External id": {external}, "correlation": {correlation}'
        self.gpu.append(self.span(cat, name, self.threads[record.autograd], start, end, args))
        return correlation

    def work(
        self,
        record: Record,
        cats: tuple[str, ...],
        name: str,
        external: int,
        stream: int,
        args: str,
    ) -> None:
        """A GPU event, the call that launched it and the flow arrow between them."""
        collective = isinstance(record.instruction, Collective)
        start = record.host_start + (44_000 if collective else 10_000)
        correlation = self.call(record, cats[1], cats[2], external, start, start + 5_000)
        row, flow = (
            self.row(self.device, stream),
            f'"id": {correlation}, "cat": "ac2g", "name": "ac2g"',
        )
        args = (
            f'"External id": {external}, "device": {self.device}, "stream": {stream}, '
            f'"correlation": {correlation}{args}'
        )
        self.gpu += [
            self.point(f'"ph": "s", {flow}', self.threads[record.autograd], start),
            self.span(cats[0], name, row, record.gpu_start, record.gpu_end, args),
            self.point(f'"ph": "f", "bp": "e", {flow}', row, record.gpu_start),
        ]

    def gpu_annotation(self, name: str, external: int, stream: int, work: list[Record]) -> None:
        row, args = self.row(self.device, stream), f'"External id": {external}'
        start, end = work[0].gpu_start, work[-1].gpu_end
        self.gpu.append(self.span("gpu_user_annotation", name, row, start, end, args))

    def launch(self, record: Record, work: Launch) -> None:
        external = self.op(record, "cpu_op", work.op, self.inputs(work))
        args = self.device_fields(
            self.vendor, work.name, work.size, 8 * self.vendor.device["numSms"]
        )
        cats = self.launch_call(work, self.vendor)
        self.work(record, cats, work.name, external, self.vendor.streams[0], args)
        if work.blocks_host:
            times = record.host_start + 16_000, record.host_end - 1_000
            self.call(record, "cuda_runtime", f"{self.api}StreamSynchronize", external, *times)
        if record.annotation:
            self.annotated[id(record.annotation)][2].append(record)

    def collective(self, record: Record, call: Collective) -> None:
        on_kernel, on_op, on_annotation = self.collective_fields(call)
        external = self.op(record, "cpu_op", "record_param_comms", on_op)
        label = ANNOTATIONS[call.name]
        annotation = self.op(record, "user_annotation", label, on_annotation, inset=15_000)
        name = self.vendor.kernels[call.name].format(dtype="bf16" if call.dtype == BF16 else "f32")
        api = (
            ("cuda_runtime", "hipExtLaunchKernel")
            if self.vendor.rocm
            else ("cuda_driver", "cuLaunchKernelEx")
        )
        stream = self.vendor.streams[1 + job.GROUPS.index(call.groups)]
        args = self.device_fields(self.vendor, name, 0, 32) + on_kernel
        self.work(record, ("kernel", *api), name, external, stream, args)
        self.gpu_annotation(label, annotation, stream, [record])

    def wait(self, record: Record) -> None:
        args = ', "Collective name": "wait", "In msg nelems": 0, "Out msg nelems": 0'
        external = self.op(record, "cpu_op", "record_param_comms", args)
        times = record.host_start + 2_000, record.host_end - 1_000
        self.call(record, "cuda_runtime", f"{self.api}StreamWaitEvent", external, *times)

    def allocate(self, record: Record, size: int) -> None:
        args = {
            "Total Reserved": job.RESERVED_BYTES,
            "Total Allocated": self.allocated + size,
            "Bytes": size,
            "Addr": 0x7F00_0000_0000 + self.allocated + min(size, 0),  # Freed in reverse order.
            "Device Id": self.local_rank,
            "Device Type": 1,
        }
        self.allocated += size
        keys = '"ph": "i", "cat": "cpu_instant_event", "s": "t", "name": "[memory]"'
        row = self.threads[record.autograd] + fields({"args": args})
        self.host.append(self.point(keys, row, record.host_start))

    def metadata(self, end: int) -> list[str]:
        main, gpu = self.row(self.pid, 0), self.row(self.device, 0)
        names = [
            ("process_name", main, {"name": "python"}),
            ("process_labels", main, {"labels": "CPU"}),
            ("process_name", gpu, {"name": "python"}),
            ("process_labels", gpu, {"labels": f"GPU {self.device}"}),
            ("thread_name", self.threads[0], {"name": f"thread {self.pid} (python)"}),
            ("thread_name", self.threads[1], {"name": f"thread {self.pid + 300} (pt_autograd_0)"}),
        ]
        for stream in self.vendor.streams:
            names.append(
                ("thread_name", self.row(self.device, stream), {"name": f"stream {stream} "})
            )
        spans = '"pid": "Spans", "tid": "PyTorch Profiler"'
        return [
            *(
                self.point(f'"name": "{name}", "ph": "M"', row + fields({"args": args}), 0)
                for name, row, args in names
            ),
            self.span("Trace", "PyTorch Profiler (0)", spans, 0, end, '"Op count": 0'),
            self.point(
                '"name": "Record Window End", "ph": "i", "s": "g"', '"pid": "", "tid": ""', end
            ),
        ]

    def format(self, records: list[Record]) -> list[str]:
        for record in records:
            match instruction := record.instruction:
                case Range():
                    external = self.op(record, instruction.cat, instruction.name)
                    self.annotated[id(record)] = [instruction.name, external, []]
                case Launch():
                    self.launch(record, instruction)
                case Collective():
                    self.collective(record, instruction)
                case Wait():
                    self.wait(record)
                case Allocate():
                    self.allocate(record, instruction.size)
        for name, external, work in self.annotated.values():
            if work:
                self.gpu_annotation(name, external, self.vendor.streams[0], work)
        # The profiler lets the GPU finish before it stops.
        last = records[-1]
        times = last.host_end + 20_000, last.gpu_end + 8_000
        self.call(last, "cuda_runtime", f"{self.api}DeviceSynchronize", 0, *times)
        return self.host + self.gpu + self.metadata(last.gpu_end + 50_000)
