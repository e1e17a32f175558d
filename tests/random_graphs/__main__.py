"""A long run: prints each failing seed with its reduced model, and exits with 1 if there is one."""

import argparse
import faulthandler
import sys

from tests.random_graphs.generator import check
from tests.random_graphs.thresholds import AS_LARGE

parser = argparse.ArgumentParser("python -m tests.random_graphs", description=__doc__)
parser.add_argument("start", type=int)
parser.add_argument("count", type=int)
parser.add_argument("--engine", default="cpu", help="what is held to the reference")
parser.add_argument("--as-large", action="store_true", help="plan small tensors as if they were large")
parser.add_argument("--verbose", action="store_true", help="print each seed first, to find one that kills the process")
arguments = parser.parse_args()

faulthandler.enable()
failed = []
for seed in range(arguments.start, arguments.start + arguments.count):
    if arguments.verbose or seed % 500 == 0:
        print(f"at seed {seed}", file=sys.stderr, flush=True)
    try:
        report = check(seed, arguments.engine, **(AS_LARGE if arguments.as_large else {}))
    except Exception as error:  # One finding must not end a long run.
        report = f"seed {seed} cannot be run: {error!r}\n"
    if report:
        failed.append(seed)
        print(report, flush=True)
print(f"{len(failed)} of {arguments.count} graphs failed: {failed}")
sys.exit(bool(failed))
