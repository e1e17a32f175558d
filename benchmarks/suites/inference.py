"""One model on one input, again and again."""

from functools import cache, partial

from benchmarks import machine, models, operations
from benchmarks.engines import ENGINES, JUDGE
from benchmarks.measuring import check, race
from benchmarks.results import Row
from benchmarks.workloads import TOLERANCE


def measure(workload, engines, name, settings):
    path, feeds = models.path_of(workload.model), workload.feeds()
    row = race_model(name, path, feeds, engines, settings, TOLERANCE)
    if not row.failed and (count := operations.count(path, feeds)):
        share = count / row.figures[engines[0]] / machine.peak_flops(settings.threads)
        row.notes["share of peak"] = f"{share:.0%}"
    return [row]


def race_model(name, model, feeds, engines, settings, tolerance):
    loaded = cache(lambda engine: ENGINES[engine](settings.threads)(model))
    expected = loaded(JUDGE)(feeds)
    row, runners = Row(name, dict.fromkeys(engines)), {}
    for engine in engines:
        try:
            run = partial(loaded(engine), feeds)
            error = check(run(), expected, tolerance)
        except Exception as failure:  # Whatever stops one engine, the others still race.
            print(f"{engine} on {name}: {failure!r}")
            row.figures[engine] = type(failure).__name__
            continue
        runners[engine] = run
        if engine == engines[0]:
            row.notes["error"] = f"{error:.0e}"
    row.figures |= race(runners, settings)
    return row
