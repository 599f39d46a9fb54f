"""Runs the programs of all ranks side by side, and gives every instruction its times."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from . import job
from .faults import Conditions
from .model import Model
from .program import ITEM_BYTES, Collective, Instruction, Launch, Range, Wait
from .vendors import Vendor

NOISE = 0.01
OP_NS, COLLECTIVE_OP_NS, WAIT_NS = 18_000, 55_000, 6_000  # Host time.
LAUNCH_DELAY_NS, KERNEL_GAP_NS, COLLECTIVE_LATENCY_NS = 2_000, 1_200, 9_000


@dataclass(slots=True)
class Record:
    """An instruction as it ran. The GPU times are 0 where it launched nothing."""

    instruction: Instruction
    step: int
    autograd: bool
    annotation: "Record | None"  # The innermost one on the same thread.
    host_start: int
    host_end: int
    gpu_start: int = 0
    gpu_end: int = 0
    category: str = ""
    wait_ns: int = 0


@dataclass
class Rank:
    noise: dict[str, Random]
    host: int  # When the host is next free,
    compute: int = 0  # the compute stream,
    streams: dict[job.Groups, int] = field(default_factory=dict)  # and each group's stream.
    ends: dict[Collective, int] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)

    def jitter(self, source: str, ns: float) -> int:
        return round(ns * (1 + NOISE * 12**0.5 * (self.noise[source].random() - 0.5)))


def bus_bytes(call: Collective) -> float:
    """The bytes that nccl-tests divides by time to get the bus bandwidth."""
    size = max(call.in_elements, call.out_elements) * ITEM_BYTES[call.dtype]
    return size * (2 if call.name == "allreduce" else 1) * (1 - 1 / call.groups.size)


class Engine:
    def __init__(self, vendor: Vendor, seed: int, conditions: Conditions) -> None:
        self.vendor, self.conditions = vendor, conditions
        # A fault may reorder instructions or add some. With a source of noise for each kind of
        # work, every kernel and transfer still draws what it does in the healthy run.
        sources = ["launch", "call", "kernel", *(groups.description for groups in job.GROUPS)]
        self.ranks = [
            Rank(
                {source: Random(f"{seed} {rank} {source}") for source in sources},
                host=100_000 + round(30_000 * Random(f"{seed} {rank}").random()),
            )
            for rank in range(job.WORLD)
        ]

    def run(self, steps: range) -> list[list[Record]]:
        programs = [Model(self.vendor, self.conditions, r).step() for r in range(job.WORLD)]
        for step in steps:
            markers = [Range(f"ProfilerStep#{step}", program) for program in programs]
            self.execute(markers, step, False, [None] * job.WORLD)
        return [rank.records for rank in self.ranks]

    def execute(
        self,
        instructions: Sequence[Instruction],
        step: int,
        autograd: bool,
        annotations: Sequence[Record | None],
    ) -> None:
        """Run the same instruction on every rank; only its sizes may differ between them."""
        records = [
            Record(instruction, step, autograd, annotation, rank.host, rank.host)
            for rank, instruction, annotation in zip(
                self.ranks, instructions, annotations, strict=True
            )
        ]
        for rank, record in zip(self.ranks, records, strict=True):
            rank.records.append(record)

        match first := instructions[0]:
            case Range():
                for rank in self.ranks:
                    rank.host += first.host_ns
                if first.cat == "user_annotation":
                    annotations = [None] * job.WORLD if first.autograd else records
                for children in zip(*(i.body for i in instructions), strict=True):
                    self.execute(children, step, autograd or first.autograd, annotations)
            case Launch():
                for number, record in enumerate(records):
                    self.launch(number, record)
            case Collective():
                for members in first.groups.all():
                    self.communicate(members, [records[member] for member in members])
            case Wait():
                for rank, wait in zip(self.ranks, instructions, strict=True):
                    rank.host += WAIT_NS
                    rank.compute = max(rank.compute, rank.ends[wait.collective])

        for rank, record in zip(self.ranks, records, strict=True):
            record.host_end = rank.host
            rank.host += 2_000

    def launch(self, number: int, record: Record) -> None:
        rank, work = self.ranks[number], record.instruction
        slow = number == self.conditions.victim and work.category != "memory"
        slowdown = self.conditions.kernel_slowdown if slow else 1
        rank.host += rank.jitter("launch", OP_NS)
        record.category = work.category
        record.gpu_start = max(rank.host + LAUNCH_DELAY_NS, rank.compute + KERNEL_GAP_NS)
        record.gpu_end = record.gpu_start + rank.jitter("kernel", work.dur_ns * slowdown)
        rank.compute = record.gpu_end
        if work.blocks_host:
            rank.host = record.gpu_end + 6_000

    def communicate(self, members: list[int], records: list[Record]) -> None:
        """Each member starts when it is ready. Data moves once all have, and all end together."""
        ranks, groups = [self.ranks[member] for member in members], records[0].instruction.groups
        for rank, record in zip(ranks, records, strict=True):
            rank.host += rank.jitter("call", COLLECTIVE_OP_NS)
            free = max(rank.compute, rank.streams.get(groups, 0))
            record.gpu_start = max(rank.host + LAUNCH_DELAY_NS, free + KERNEL_GAP_NS)
        slowdown = self.conditions.link_slowdown if self.conditions.victim in members else 1
        size = max(bus_bytes(record.instruction) for record in records)
        transfer = COLLECTIVE_LATENCY_NS + slowdown * size / self.vendor.bus_rate
        last_start = max(record.gpu_start for record in records)
        end = last_start + ranks[0].jitter(groups.description, transfer)
        for rank, record in zip(ranks, records, strict=True):
            record.category, record.wait_ns = "communication", last_start - record.gpu_start
            record.gpu_end = rank.streams[groups] = rank.ends[record.instruction] = end
