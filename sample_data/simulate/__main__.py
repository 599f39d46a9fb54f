"""Regenerate the simulated sample runs."""

import argparse
from pathlib import Path

from . import FAULTS, VENDORS, simulate, write_run, write_serving


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simulate", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fault", choices=FAULTS)
    args = parser.parse_args()
    for vendor in VENDORS:
        sim = simulate(vendor, seed=args.seed, fault=args.fault)
        folder = write_run(sim, args.output / vendor)
        print(f"{folder}: simulated step of {sim.truth.mean_step_ns / 1e6:.2f} ms")
    if not args.fault:  # The faults are those of training.
        folder = args.output / "trtllm"
        print(f"{folder}: simulated workers {', '.join(write_serving(folder, args.seed))}")


if __name__ == "__main__":
    main()
