"""A long run: prints each finding, and exits with 1 if there is one."""

import argparse
import sys
import time

from tests.fuzzing.trial import findings

BATCH = 400

parser = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
parser.add_argument("seeds", type=int, nargs="*", help="try just these")
parser.add_argument("--start", type=int, default=0, help="the first seed")
parser.add_argument("--minutes", type=float, default=20)
arguments = parser.parse_args()

began, tried, found = time.monotonic(), 0, 0
while not tried or (not arguments.seeds and time.monotonic() - began < arguments.minutes * 60):
    seeds = arguments.seeds or range(arguments.start + tried, arguments.start + tried + BATCH)
    for finding in findings(seeds):
        found += 1
        print(finding, flush=True)
    tried += len(seeds)
    print(f"{found} findings in {tried} mutants, {(time.monotonic() - began) / 60:.1f} minutes", flush=True)
sys.exit(bool(found))
