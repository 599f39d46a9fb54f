"""tracekit beside HTA 0.5.0 on one Kineto file, or a folder of them."""

import argparse

from harness import HTA_JOB, TRACEKIT_JOB, hta_python, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--hta-python", help="a Python that has HTA; by default one is set up")
    args = parser.parse_args()
    ours = measure(TRACEKIT_JOB.format(options="cache=False"), args.trace, repeats=3)
    print(f"tracekit: {ours}", flush=True)
    theirs = measure(HTA_JOB, args.trace, python=args.hta_python or hta_python())
    print(f"HTA:      {theirs}")
    print(
        f"tracekit is {theirs.seconds / ours.seconds:.1f} times faster, "
        f"in {ours.peak_mb / theirs.peak_mb:.0%} of the memory."
    )


if __name__ == "__main__":
    main()
