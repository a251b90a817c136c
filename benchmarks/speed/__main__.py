"""Times our clippers beside Optax's, interleaved, and prints a Markdown table."""

import argparse
import os
import platform

import jax
import optax

from benchmarks.speed.harness import HEADER
from benchmarks.speed.suites import SUITES, Settings
from benchmarks.speed.workloads import TREES

DTYPES = ["float32", "bfloat16"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    choices = {"--suites": [*SUITES], "--trees": [*TREES], "--dtypes": DTYPES}
    for flag, names in choices.items():
        parser.add_argument(flag, nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=7, help="timed rounds per case")
    args = parser.parse_args()
    if args.repeats < 2:
        parser.error(f"--repeats must be at least 2; got {args.repeats}")

    print(
        f"JAX {jax.__version__}, Optax {optax.__version__}, "
        f"Python {platform.python_version()}; device: {jax.devices()[0].device_kind}; "
        f"host: {os.cpu_count()} cores, {platform.machine()}; {args.repeats} rounds.\n"
    )
    print(HEADER)
    for name in args.suites:
        SUITES[name](Settings(args.trees, args.dtypes, args.repeats))


if __name__ == "__main__":
    main()
