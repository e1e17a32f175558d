"""A seed's graph, and the check of it."""

from functools import partial

import numpy as np

import sardonyx as sx
from sardonyx.backends.cpu.options import CpuOptions
from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Tolerance
from sardonyx.comparison.engines import Engine, open_engine
from sardonyx.comparison.judge import Judge
from tests.random_graphs import arithmetic, layers, movement
from tests.random_graphs.draft import Draft

OPSET = 21
STEPS = {**arithmetic.STEPS, **movement.STEPS, **layers.STEPS}
#: A fifth of `compare`'s default for float32. What is ill-conditioned is excused by simulated rounding instead.
RTOL = 2e-5


def generate(seed):
    """A model, and its feeds for each run."""
    draft = Draft(seed)
    steps, weights = list(STEPS), np.array(list(STEPS.values()))
    weights *= draft.random.exponential(size=len(steps))  # Each graph has its own favourites.
    wanted = draft.between(2, 16)
    while len(draft.nodes) < wanted:
        draft.attempt(steps[draft.random.choice(len(steps), p=weights / weights.sum())])
    return draft.model(OPSET), draft.feeds()


def cpu_engine(threads, **options):
    options = CpuOptions(cache=False, cores=threads, **options)
    return Engine("cpu", lambda model: partial(sx.Evaluator(model, options=options).run, None))


def check(seed, engine="cpu", **options):
    """None if `engine` agrees with the reference on this seed's graph; otherwise a report with the reduced model."""
    model, runs = generate(seed)
    tested = cpu_engine(1 + seed % 3, **options) if engine == "cpu" else open_engine(engine)
    loaded = tested.load(model)  # Once for all runs: what was planned for one size must be right for the next.
    judge = Judge((open_engine("reference"), Engine(tested.name, lambda _: loaded)), Tolerance(RTOL))
    for run, feeds in enumerate(runs):
        case = Case(model, feeds)
        if finding := judge.examine(judge.run(case)):
            report = sx.compare(model, feeds, ("reference", tested), rtol=RTOL)
            if report.fault:
                case, finding = report.fault.case, report
            else:
                finding = f"{finding}\nA new evaluator does not show this: it depends on earlier runs or on timing."
            shapes = {name: value.shape for name, value in case.feeds.items()}
            return f"seed {seed}, run {run}: {finding}\nfed shapes: {shapes}\n{case.text()}\n"
    return None
