"""All the checks of one seed."""

import logging
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx

import sardonyx as sx
from sardonyx.backends.cpu.options import CpuOptions
from sardonyx.comparison.bisection import bisect
from sardonyx.comparison.case import Case
from sardonyx.comparison.engines import Engine, open_engine
from sardonyx.comparison.referee import _Treatment
from tests.random_graphs.differences import check_gradients
from tests.random_graphs.draft import subgraphs, walk
from tests.random_graphs.generator import generate, generate_with_loss, with_outliers
from tests.random_graphs.oracle import GraphJudge
from tests.random_graphs.thresholds import AS_LARGE
from tests.random_graphs.treatments import InFloat64, treated

REFERENCE = open_engine("reference")
CONTROL_FLOW = ("Scan", "Loop", "If")

#: How much of a graph ran as machine code. If Python drives a Loop or an If, only their bodies are compiled.
FULLY_COMPILED = "fully compiled"
BODIES_COMPILED = "compiled, but for Loop and If nodes themselves"
PARTLY_COMPILED = "with other nodes on NumPy"
NOT_COMPILED = "with a run wholly on NumPy, for a weight out of range"


@dataclass
class Outcome:
    seed: int
    #: What the graph held and what was checked, for the summary.
    kinds: set = field(default_factory=set)
    finding: str | None = None


class Failure(Exception):
    pass


def check(seed, engine="cpu"):
    """Holds `engine` to the reference on this seed's graph."""
    outcome = Outcome(seed)
    try:
        _Trial(seed, engine, outcome.kinds).run()
    except Failure as failure:
        outcome.finding = str(failure)
    return outcome


def model_of(seed):
    """The seed's model, its feeds for each run, and the variables of its gradients, if it has any."""
    return generate_with_loss(seed) if seed % 5 == 0 else (*generate(seed), [])


class _Trial:
    def __init__(self, seed, engine, kinds):
        self.random, self.kinds = np.random.default_rng([seed, 1]), kinds
        self.forward, self.runs, self.variables = model_of(seed)
        kinds.update(_contents(self.forward))
        self.model = self.forward
        self.is_cpu, self.is_cached = engine == "cpu", seed % 7 == 0
        if self.is_cpu:
            options = CpuOptions(cache=self.is_cached, cores=1 + seed % 3, **(AS_LARGE if seed % 2 else {}))
            engine = Engine("cpu", lambda model: partial(sx.Evaluator(model, options=options).run, None))
            kinds.add("thresholds lowered" if seed % 2 else "default thresholds")
        self.engine = open_engine(engine)

    def run(self):
        if self.variables:
            self.model = sx.grad(self.forward, self.forward.graph.output[0].name, self.variables)
            if self.random.random() < 0.7:  # The backward pass alone fuses differently.
                del self.model.graph.output[0]
            self.kinds.add("gradients")
        with _logged() as log:
            results = self._compare(log)
        if self.is_cpu:
            self.kinds.add(_extent_of_compilation(log))
            if self.is_cached:
                self._load_from_cache(results)
        if self.variables and "float16" not in self.kinds:  # There, the rules' constants have three digits.
            self._differentiate_numerically()

    def _compare(self, log):
        """Each engine is loaded once for all runs: what was planned for one size must be right for the next."""
        judge = GraphJudge((_loaded(REFERENCE, self.model), _loaded(self.engine, self.model)))
        trials = [self._examine(judge, feeds, log) for feeds in self.runs]
        run = int(np.argmax([sum(each.size for each in feeds.values()) for feeds in self.runs]))
        if self.random.random() < 0.8 and (feeds := with_outliers(self.runs[run], self.random)):
            self.kinds.add("outliers")
            ordinary = dict(zip(trials[run].cases[0].graph.outputs, trials[run].results[0], strict=True))
            self._examine(replace(judge, ordinary=ordinary), feeds, log, self.runs[run])
        if all(np.isnan(each).all() for trial in trials for each in trial.results[0]):
            self.kinds.add("with nothing but NaN to compare")
        return [trial.results[1] for trial in trials]

    def _examine(self, judge, feeds, log, ordinary_feeds=None):
        earlier = len(log)
        trial = judge.run(case := Case(self.model, feeds))
        for reason in _reasons(log[earlier:], "the whole graph ran on NumPy: "):
            if "weight not finite" not in reason or not _has_weight_out_of_range(case):
                raise Failure(f"the whole graph ran on NumPy: {reason}\n{_described(case)}")
        if finding := judge.examine(trial):
            raise Failure("with outliers, " * bool(ordinary_feeds) + self._reduced(finding, ordinary_feeds))
        return trial

    def _reduced(self, finding, ordinary_feeds):
        case = finding.trial.cases[0]
        if isinstance(finding.trial.results[0], sx.Error):
            return f"{finding}\n{_described(case)}"
        values_for = partial(sx.Evaluator(self.model, "reference").run, None, intermediate=True)
        judge = GraphJudge((REFERENCE, self.engine), ordinary=values_for(ordinary_feeds) if ordinary_feeds else {})
        if again := judge.probe(case):
            finding = bisect(judge, again, values_for(case.feeds))
            return f"{finding}\n{_described(finding.trial.cases[0])}"
        return f"{finding}\nA new evaluator does not show this: it depends on earlier runs.\n{_described(case)}"

    def _load_from_cache(self, results):
        """A second evaluator must compile nothing, and give the very same results."""
        with _logged() as log:
            second = self.engine.load(self.model)
            for feeds, first in zip(self.runs, results, strict=True):
                if not all(map(partial(np.array_equal, equal_nan=True), second(feeds), first)):
                    raise Failure(f"the cached artifact gives other results\n{_described(Case(self.model, feeds))}")
        if _reasons(log, "compiling for ") or not _reasons(log, "loaded from the cache for "):
            raise Failure(f"a second evaluator did not load from the cache\n{_described(Case(self.model, feeds))}")
        self.kinds.add("loaded from the cache")

    def _differentiate_numerically(self):
        feeds = self.runs[self.random.integers(len(self.runs))]
        results = treated(Case(self.model, feeds), InFloat64())(feeds)
        gradients = dict(zip(self.variables, results[-len(self.variables) :], strict=True))
        confirmed, problem = check_gradients(self.forward, gradients, feeds, self.random)
        if problem:
            raise Failure(f"{problem}\n{_described(Case(self.forward, feeds))}")
        if confirmed:
            self.kinds.add("gradients confirmed by finite differences")


def _loaded(engine, model):
    run = engine.load(model)
    return Engine(engine.name, lambda _: run)


def _described(case):
    return f"fed shapes: { {name: value.shape for name, value in case.feeds.items()} }\n{case.text()}"


def _contents(model):
    nodes = [*walk(model.graph.node), *(node for function in model.functions for node in walk(function.node))]
    kinds = {f"{node.op_type} bodies" for node in nodes if node.op_type in CONTROL_FLOW}
    if kinds:
        kinds.add("bodies")
    if any(subgraphs(inner) for node in nodes for graph in subgraphs(node) for inner in graph.node):
        kinds.add("nested bodies")
    if model.functions:
        kinds.add("local functions")
    types = {each.type.tensor_type.elem_type for each in model.graph.input}
    types.update(each.i for node in nodes for each in node.attribute if each.name == "to")
    if onnx.TensorProto.FLOAT16 in types:
        kinds.add("float16")
    return kinds


@contextmanager
def _logged():
    """The messages of the "sardonyx" logger."""
    logger, handler, messages = logging.getLogger("sardonyx"), logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage())
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _reasons(log, start):
    return [message.removeprefix(start) for message in log if message.startswith(start)]


def _extent_of_compilation(log):
    if _reasons(log, "the whole graph ran on NumPy: "):
        return NOT_COMPILED
    if not (_reasons(log, "compiling for ") or _reasons(log, "loaded from the cache for ")):
        raise Failure("the log does not say that anything was compiled")
    fallbacks = {reason.split()[0] for reason in _reasons(log, "on NumPy: ")}
    return PARTLY_COMPILED if fallbacks - {"Loop", "If"} else BODIES_COMPILED if fallbacks else FULLY_COMPILED


def _has_weight_out_of_range(case):
    """The one trap that valid data can cause: some convolutions' kernels need computed weights to be moderate."""
    peaks = []

    class Watching(_Treatment):
        def before(self, operator, inputs):
            if operator.op_type in ("Conv", "ConvTranspose"):
                peaks.append(float(np.abs(inputs[operator.node.inputs[1]]).max()))
            return inputs

    treated(case, Watching())(case.feeds)
    return not all(peak < 1e9 for peak in peaks)
