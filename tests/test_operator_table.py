"""docs/operators.md: that it is current, and that what it says about NumPy is true."""

from collections import defaultdict

import numpy as np
import onnx
import pytest

from sardonyx.backends.cpu.compiling import compiler_for
from sardonyx.backends.cpu.device import CpuDevice
from sardonyx.compiler.loop_ir.steps import Fallback
from sardonyx.ir.dims import Example
from sardonyx.ir.types import TensorType, type_of
from sardonyx.transforms.autodiff.loading import load_checked
from scripts.operator_table import INDEX, PAGE, index, operators_on_numpy, page
from tests.operators.sample import Sample, all_samples, fixed
from tests.support.node_cases import node_cases

DOUBLING = onnx.parser.parse_graph(
    "body (int64 trip, bool go, float[] x) => (bool on, float[] y) { on = Identity(go)  y = Concat<axis = 0>(x, x) }"
)
#: Nodes that the page names, and that neither a node case nor a sample has.
EXTRA = [
    *(Sample(name, [], {"shape": [2]}) for name in ("RandomNormal", "RandomUniform")),
    *(Sample(name, [np.ones((1, 2), "f")]) for name in ("RandomNormalLike", "RandomUniformLike", "Multinomial")),
    Sample("Loop", [np.array(3), None, np.ones(2, "f")], {"body": DOUBLING}),
    Sample("BitCast", [np.ones(2, "e")], {"to": onnx.TensorProto.INT16}),
    Sample("MelWeightMatrix", [fixed(5), fixed(64), fixed(16000), np.ones((), "f"), np.full((), 7000, "f")]),
]
#: Words in the reasons that the page gives for all operators.
GENERAL = ("empty", "object", "complex", "depends on data")


def test_the_operator_table_is_current():
    written = PAGE.read_text(encoding="utf-8")
    if f"onnx {onnx.__version__} defines" not in written:
        pytest.skip("the page lists the versions of another release of onnx")
    assert written == page(), "run `python -m scripts.operator_table`"


def test_the_index_of_operators_is_current():
    assert INDEX.read_text(encoding="utf-8") == index(), "run `python -m scripts.operator_table`"


def fallbacks(model, feeds):
    """After lowering alone. The integers that exporters write as constants, such as axes and shapes, are made so."""
    feeds = dict(feeds)
    for declared in list(model.graph.input)[1:]:
        if isinstance(value := feeds[declared.name], np.ndarray) and value.ndim < 2 and value.dtype.kind == "i":
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(declared.name), declared.name))
            model.graph.input.remove(declared)
    if not all(isinstance(value, np.ndarray) for value in feeds.values()):
        return []
    loaded, registry = load_checked(model)
    types = [TensorType(type_of(feeds[name]).dtype, feeds[name].shape) for name in loaded.graph.inputs]
    compiler = compiler_for(CpuDevice(registry, 1))
    plan = compiler.lower(compiler.rewrite(loaded.graph), types, {}, Example({}), may_break=True)
    return [step for step in plan.steps if isinstance(step, Fallback)]


def test_the_operators_on_numpy_are_just_those_that_the_page_lists():
    examples = [(case.model, case.feeds) for name, case in node_cases().items() if "_expanded" not in name]
    examples += [(sample.model(), sample.feeds) for sample in (*all_samples().values(), *EXTRA)]
    reasons = defaultdict(set)
    for model, feeds in examples:
        if not any(value.dtype.hasobject for value in feeds.values() if isinstance(value, np.ndarray)):
            for step in fallbacks(model, feeds):
                reasons[step.operator.op_type].add(step.reason)
    unlisted = {
        (name, reason)
        for name in reasons.keys() - operators_on_numpy()
        for reason in reasons[name]
        if not any(word in reason for word in GENERAL)
    }
    assert not unlisted
    seen = {name for name in reasons if not all("empty" in reason for reason in reasons[name])}
    assert not operators_on_numpy() - seen, "these are compiled now: take them out of scripts/operator_table.py"
