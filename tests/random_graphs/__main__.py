"""A long run: prints each failing seed with its reduced model, then a summary. Exits with 1 if a seed failed."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from functools import partial

import onnx

from tests.random_graphs.isolation import outcomes
from tests.random_graphs.trial import check, model_of

parser = argparse.ArgumentParser("python -m tests.random_graphs", description=__doc__)
parser.add_argument("start", type=int)
parser.add_argument("count", type=int)
parser.add_argument("--engine", default="cpu", help="what is held to the reference")
parser.add_argument("--cache", help="a folder that keeps kernels for later runs; by default a temporary one")
parser.add_argument("--show", action="store_true", help="print the seeds' whole models, and run nothing")
arguments = parser.parse_args()
seeds = range(arguments.start, arguments.start + arguments.count)

if arguments.show:
    for seed in seeds:
        print(onnx.printer.to_text(model_of(seed)[0]))
    sys.exit()

kinds, failed = Counter(), []
with tempfile.TemporaryDirectory(prefix="sardonyx-graphs-") as temporary:
    results = outcomes(seeds, arguments.cache or temporary, partial(check, engine=arguments.engine))
    for done, outcome in enumerate(results, 1):
        if outcome.finding:
            failed.append(outcome.seed)
            print(f"seed {outcome.seed}: {outcome.finding}\n", flush=True)
        else:
            kinds.update(outcome.kinds)
        if done % 500 == 0:
            print(f"{done} graphs, {len(failed)} failed", file=sys.stderr, flush=True)

print(f"{len(seeds) - len(failed)} of {len(seeds)} graphs passed, in {sum(os.times()[:4]):.0f} s of processor time:")
for kind, count in sorted(kinds.items(), key=lambda item: item[0].lower()):
    print(f"{count:8}  {kind}")
print(f"{len(failed)} failed: {failed}")
sys.exit(bool(failed))
