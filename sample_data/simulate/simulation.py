"""From a vendor, a seed and a fault to a simulated run and its true figures."""

from dataclasses import dataclass
from random import Random
from statistics import fmean

from . import job
from .engine import Engine, Record
from .faults import FAULTS, Conditions, plant
from .iterations import Iteration, log_iterations
from .truth import Truth, rank_truth, step_durations
from .vendors import VENDORS, Vendor


@dataclass(frozen=True, repr=False)
class Simulation:
    vendor: Vendor
    conditions: Conditions
    steps: range  # The profiled ones.
    records: list[list[Record]]  # By rank.
    iterations: list[Iteration]
    truth: Truth


def _mean_step_ns(records: list[list[Record]]) -> float:
    return fmean(ns for rank in records for ns in step_durations(rank).values())


def simulate(vendor: str, seed: int = 0, fault: str | None = None, steps: int = 5) -> Simulation:
    """Simulate the job on "gb200" or "mi300x", with `steps` profiled steps from number 45."""
    if vendor not in VENDORS:
        raise ValueError(f"vendor must be one of {list(VENDORS)}, not {vendor!r}")
    if fault is not None and fault not in FAULTS:
        raise ValueError(f"fault must be None or one of {FAULTS}, not {fault!r}")
    if not 1 <= steps <= job.ITERATIONS - job.PROFILE_START:
        raise ValueError(f"steps must be 1 to {job.ITERATIONS - job.PROFILE_START}, not {steps}")

    machine, conditions = VENDORS[vendor], Conditions()
    window = range(job.PROFILE_START, job.PROFILE_START + steps)
    records = Engine(machine, seed, conditions).run(window)
    healthy_step_ns = _mean_step_ns(records)
    if fault:
        victim = int(Random(f"{seed} victim").random() * job.WORLD)
        conditions = plant(fault, victim, healthy_step_ns)
        records = Engine(machine, seed, conditions).run(window)

    ranks = [rank_truth(rank) for rank in records]
    iterations = log_iterations(ranks[-1].step_ns, seed, primus=machine.rocm)
    mean_step_ns = _mean_step_ns(records)
    truth = Truth(
        ranks=ranks,
        logged_step_ms={iteration.number: iteration.ms for iteration in iterations},
        victim=conditions.victim,
        mean_step_ns=mean_step_ns,
        fault_cost_ns=mean_step_ns - healthy_step_ns,
        exposed_comm_ns=fmean(rank.exposed_comm_ns for rank in ranks) / steps,
        exposed_wait_ns=fmean(rank.exposed_wait_ns for rank in ranks) / steps,
        idle_ns=mean_step_ns - fmean(rank.span_ns - rank.idle_ns for rank in ranks) / steps,
    )
    return Simulation(machine, conditions, window, records, iterations, truth)
