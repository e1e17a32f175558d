"""Each rewrite, before and after."""

import re

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.backends import open_device
from sardonyx.ir.printer import format_graph
from sardonyx.transforms.autodiff.loading import load_checked
from sardonyx.transforms.common_subexpressions import eliminate_common_subexpressions
from sardonyx.transforms.folding import fold_constants
from sardonyx.transforms.inlining import inline_functions
from sardonyx.transforms.patterns.identities import remove_identities
from sardonyx.transforms.patterns.padded_convolution import merge_padding_into_convolutions
from sardonyx.transforms.patterns.transposes import merge_transposes
from sardonyx.transforms.pruning import remove_dead_nodes
from tests.cpu.plans import floats, model_of
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results

FEEDS = {"x": floats(2, 3, 4, 5)}
BRANCH = "If(yes) <then_branch = t () => (float[] p) { p = Neg(b) }, else_branch = e () => (float[] q) { q = Abs(b) }>"
CONSTANTS = {
    "w": floats(4, 3, 3, 3),
    "yes": np.array(True),
    "one": np.float32(1),
    "unit": np.float32(1),
    "around": np.array([0, 0, 1, 2, 0, 0, 3, 0]),
    "crop": np.array([0, 0, -1, 0, 0, 0, 0, 0]),
    "batch": np.array([1, 0, 0, 0, 0, 0, 0, 0]),
    "bytes": np.arange(400, dtype=np.uint8).reshape(5, 80),
    "halves": floats(5, 80).astype(np.float16),
}
FUNCTIONS = """
<domain: "local", opset_import: ["" : 21, "local" : 1]> twice <slope> (a) => (b) {
  h = local.once<slope : float = @slope>(a)  b = local.once<slope = 0.5>(h) }
<domain: "local", opset_import: ["" : 21]> once <slope> (a) => (b) { b = LeakyRelu<alpha : float = @slope>(a) }
"""
#: None means that nothing changes.
CASES = {
    "nested calls": (
        inline_functions,
        "y = local.twice<slope = 0.25>(x)",
        """LeakyRelu__1 = LeakyRelu<alpha=0.25>(x)  once__0 = Identity(LeakyRelu__1)
        LeakyRelu__3 = LeakyRelu<alpha=0.5>(once__0)  once__2 = Identity(LeakyRelu__3)  y = Identity(once__2)""",
    ),
    "small constants": (
        fold_constants,
        "c = Constant<value_float = 2.0>()  d = Add(c, one)  y = Mul(x, d)",
        "y = Mul(x, d)",
    ),
    "a quantized weight": (fold_constants, "real = DequantizeLinear(bytes, one)  y = MatMul(x, real)", None),
    "a float16 weight": (fold_constants, "real = Cast<to = 1>(halves)  y = MatMul(x, real)", None),
    "a large result": (fold_constants, "big = Expand(one, shape)  y = Add(x, big)", None),
    "identities": (
        remove_identities,
        "a = Identity(x)  b = Identity(a)  c = Neg(b)  y = Identity(c)",
        "c = Neg(x)  y = Identity(c)",
    ),
    "a captured identity": (remove_identities, f"b = Identity(x)  y = {BRANCH}", None),
    "three transposes": (
        merge_transposes,
        """a = Transpose<perm = [0, 2, 3, 1]>(x)  b = Transpose<perm = [1, 0, 2, 3]>(a)
        y = Transpose<perm = [3, 1, 0, 2]>(b)""",
        "y = Transpose<perm=(1, 0, 2, 3)>(x)",
    ),
    "zeros around an image": (
        merge_padding_into_convolutions,
        "p = Pad(x, around)  y = Conv<pads = [1, 0, 0, 1]>(p, w)",
        "y = Conv<pads=(2, 2, 3, 1)>(x, w)",
    ),
    "ones around it": (merge_padding_into_convolutions, "p = Pad(x, around, one)  y = Conv(p, w)", None),
    "its reflection": (merge_padding_into_convolutions, 'p = Pad<mode = "reflect">(x, around)  y = Conv(p, w)', None),
    "a crop": (merge_padding_into_convolutions, "p = Pad(x, crop)  y = Conv(p, w)", None),
    "a padded batch": (merge_padding_into_convolutions, "p = Pad(x, batch)  y = Conv(p, w)", None),
    "equal nodes": (
        eliminate_common_subexpressions,
        "a = Add(x, one)  b = Add(x, unit)  c = Relu(a)  d = Relu(b)  y = Mul(c, d)",
        "a = Add(x, one)  c = Relu(a)  y = Mul(c, c)",
    ),
    "other attributes": (
        eliminate_common_subexpressions,
        "a = Elu<alpha = 0.0>(x)  b = Elu<alpha = -0.0>(x)  y = Mul(a, b)",
        None,
    ),
    "an equal node that is captured": (
        eliminate_common_subexpressions,
        f"a = Neg(x)  b = Neg(x)  c = {BRANCH}  y = Add(a, c)",
        None,
    ),
}


def nodes_of(graph):
    return [line for line in format_graph(graph).splitlines() if " = " in line]


def rewritten(rewrite, body):
    model = model_of(
        f"g (float[2, 3, 4, 5] x) => (y) {{ {body} }} {FUNCTIONS}", shape=np.array([9, 2, 3, 4, 5]), **CONSTANTS
    )
    loaded, registry = load_checked(model)
    return model, registry, loaded.graph, remove_dead_nodes(rewrite(loaded.graph, registry), registry)


@pytest.mark.parametrize(("rewrite", "before", "after"), CASES.values(), ids=CASES)
def test_before_and_after(rewrite, before, after):
    model, registry, old, new = rewritten(rewrite, before)
    assert nodes_of(new) == (nodes_of(old) if after is None else re.split(r"\s{2,}", after))
    results = open_device("reference", registry).compile(new).run([FEEDS["x"]])
    assert_same(results, onnxruntime_results(model, FEEDS), 1e-5, 1e-4)


def test_random_nodes_are_neither_folded_nor_merged():
    body = "a = RandomUniformLike(one)  b = RandomUniformLike(one)  y = Sub(a, b)"
    for rewrite in (fold_constants, eliminate_common_subexpressions):
        _, _, old, new = rewritten(rewrite, body)
        assert nodes_of(new) == nodes_of(old)


def test_a_pattern_leaves_a_redefined_operator_alone():
    class Identity(sx.Operator):
        def reference(self, x):
            return x + 1

    model = model_of("g (float[2, 3, 4, 5] x) => (y) { a = Identity(x)  y = Neg(a) }")
    np.testing.assert_array_equal(sx.Evaluator(model, new_ops=[Identity]).run(None, FEEDS)[0], -(FEEDS["x"] + 1))
