"""`ReferenceEvaluator` against onnx's: the same calls must give the same results, text and errors."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import helper
from onnx.model_container import make_large_model, make_large_tensor_proto
from onnx.reference import op_run, shape_annotation_checker

import sardonyx as sx
from sardonyx.compat.reference import ReferenceEvaluator
from tests.compat.models import BRANCH, CASES, CHAIN, FUNCTIONS, HEADER, LOOP, X, parse
from tests.support.matching import assert_same
from tests.support.node_cases import node_cases

Theirs = onnx.reference.ReferenceEvaluator
every_case = pytest.mark.parametrize(("model", "feeds"), CASES.values(), ids=CASES)


def test_signatures():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert parameters(ReferenceEvaluator) == [*parameters(Theirs), ("device", "reference")]
    assert parameters(ReferenceEvaluator.run) == parameters(Theirs.run)


@pytest.mark.parametrize(
    ("proto", "opsets"),
    [(CHAIN, None), (CHAIN.graph, {"": 18}), (FUNCTIONS.functions[0], None), (CHAIN.graph.node[0], None)],
    ids=["model", "graph", "function", "node"],
)
def test_public_attributes(proto, opsets):
    ours, theirs = ReferenceEvaluator(proto, opsets), Theirs(proto, opsets)
    for name in dir(theirs):
        value = getattr(theirs, name)
        if name in ("rt_nodes_", "rt_inits_") or callable(value):
            assert name.startswith("_") or hasattr(ours, name)
        elif not name.startswith("_"):
            assert getattr(ours, name) == value, name
    assert str(ours) == str(theirs)
    assert_same(list(ours.rt_inits_.values()), list(theirs.rt_inits_.values()))
    assert [type(node).__name__ for node in ours.rt_nodes_] == [type(node).__name__ for node in theirs.rt_nodes_]


@every_case
def test_results(model, feeds, device):
    ours, theirs = ReferenceEvaluator(model, device=device), Theirs(model)
    assert_same(ours.run(None, feeds), theirs.run(None, feeds))
    everything, expected = (each.run(None, feeds, intermediate=True) for each in (ours, theirs))
    assert list(everything) == list(expected)
    assert_same(list(everything.values()), list(expected.values()))
    inner = [model.graph.node[0].output[0]]
    assert_same(ours.run(inner, feeds), theirs.run(inner, feeds))


@every_case
@pytest.mark.parametrize("verbose", [0, 1, 2, 3, 4, 5, 6, 11, 15])
def test_trace(model, feeds, verbose, capsys):
    Theirs(model, verbose=verbose).run(None, feeds)
    expected = capsys.readouterr().out
    ReferenceEvaluator(model, verbose=verbose).run(None, feeds)
    assert capsys.readouterr().out == expected
    assert bool(expected) == (verbose > 1)


def test_node_cases():
    """Results are checked elsewhere. This is about every kind of attribute, input and output passing through."""
    for name, case in node_cases().items():
        if "expanded" not in name and "bernoulli" not in name:
            expected = sx.Evaluator(case.serialized, "reference").run(None, case.feeds)
            assert_same(ReferenceEvaluator(case.serialized).run(None, case.feeds), expected, 0, 0)


LENIENT = {
    "other shape and type": (parse("g (float[7] x) => (float[7] y) { y = Abs(x) }"), {"x": X.astype(np.int32)}),
    "type outside the schema": (parse("g (x) => (y) { y = Neg(x) }"), {"x": X.astype(np.uint8)}),
    "name used again": (parse("g (x) => (y) { x = Neg(x)  y = Relu(x)  y = Add(y, x) }"), {"x": X}),
    "extra feed": (CHAIN, {"x": X, "unused": X}),
    "fed initializer": (CHAIN, {"x": X, "top": np.array(1, np.float32)}),
    "numpy scalar": (BRANCH, {"x": X, "flag": np.True_}),
    "operator of a later opset": (parse("g (x) => (y) { y = Celu(x) }", 9), {"x": X}),
    "attribute of a later opset": (
        parse("g (x) => (y) { y = CumSum <reverse = 1> (x, a) }", 9),
        {"x": X, "a": np.array(1)},
    ),
    "opset of the future": (parse("g (x) => (y) { y = Abs(x) }", 99), {"x": X}),
    "bare node": (helper.make_node("Greater", ["a", "b"], ["c"]), {"a": X, "b": X[:1]}),
    "bytes": (CHAIN.SerializeToString(), {"x": X}),
}


@pytest.mark.parametrize(("proto", "feeds"), LENIENT.values(), ids=LENIENT)
def test_accepts_what_onnx_accepts(proto, feeds, device):
    assert_same(ReferenceEvaluator(proto, device=device).run(None, feeds), Theirs(proto).run(None, feeds))


def test_unicode_arrays(device):
    feeds = {"a": np.array(["x", "yy"]), "b": np.array(["1", ""])}
    (joined,) = ReferenceEvaluator(helper.make_node("StringConcat", "ab", "c"), device=device).run(None, feeds)
    assert joined.tolist() == ["x1", "yy"]


def one_node(text):
    return parse(f"g (a, b) => (y) {{ y = {text} }}")


FAILURES = {
    "not a proto": lambda new: new(CHAIN.graph.input[0]),
    "missing file": lambda new: new("no such file.onnx"),
    "bad bytes": lambda new: new(b"\xff\xff\xff"),
    "opsets for a model": lambda new: new(CHAIN, opsets={"": 18}),
    "functions for a model": lambda new: new(CHAIN, functions=[]),
    "graph without opsets": lambda new: new(CHAIN.graph),
    "not a function": lambda new: new(CHAIN.graph, {"": 18}, [3]),
    "domain not imported": lambda new: new(CHAIN.graph, {"other": 1}),
    "unknown operator": lambda new: new(one_node("Nothing(a)")),
    "retired operator": lambda new: new(one_node("Affine(a)")),
    "unknown function": lambda new: new(one_node("local.Nothing(a)")),
    "required attribute": lambda new: new(one_node("Cast(a)")),
    "unknown attribute": lambda new: new(one_node("Identity <size = 1> (a)")).run(None, {"a": X}),
    "no op_domain": lambda new: new(CHAIN, new_ops=[int]),
    "no OpRun": lambda new: new(CHAIN, new_ops=[type("Relu", (), {"op_domain": ""})]),
    "missing input": lambda new: new(CHAIN).run(None, {}),
    "missing output": lambda new: new(CHAIN).run(["z"], {"x": X}),
    "no attributes": lambda new: new(FUNCTIONS.functions[0]).run(None, CASES["then"][1]),
    "missing link": lambda new: new(FUNCTIONS.functions[0]).run(None, CASES["then"][1], {"other": 1}),
    "undeclared type": lambda new: new(CHAIN).get_result_types("product"),
    "mixed types": lambda new: new(one_node("Add(a, b)")).run(None, {"a": X, "b": X.astype(float)}),
    "no broadcast": lambda new: new(one_node("Add(a, b)")).run(None, {"a": X, "b": X.T}),
    "bad reshape": lambda new: new(one_node("Reshape(a, b)")).run(None, {"a": X, "b": np.array([5])}),
    "bad index": lambda new: new(one_node("Gather(a, b)")).run(None, {"a": X, "b": np.array([5])}),
    "inside a branch": lambda new: new(BRANCH).run(None, {"x": X.astype(float), "flag": np.array(True)}),
    "annotated rank": lambda new: new(CHAIN, check_shape_annotations=True).run(None, {"x": X[0]}),
    "annotated type": lambda new: new(CHAIN).run(None, {"x": X.astype(float)}, check_shape_annotations=True),
    "annotated symbol": lambda new: new(
        parse("g (float[N, M] x) => (float[N, M] y) { y = Transpose(x) }"), check_shape_annotations=True
    ).run(None, {"x": X}),
}


@pytest.mark.parametrize("attempt", FAILURES.values(), ids=FAILURES)
def test_errors(attempt, device):
    with pytest.raises(Exception) as expected:
        attempt(Theirs)
    with pytest.raises(sx.Error) as raised:
        attempt(lambda *args, **kwargs: ReferenceEvaluator(*args, **kwargs, device=device))
    assert isinstance(raised.value, expected.type)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), expected.type)


def test_annotations_are_shared_with_subgraphs():
    model = parse("""g (float[N, M] x, bool flag) => (y) { y = If(flag) <
        then_branch = yes () => (float[N, M] a) { a = Transpose(x) },
        else_branch = no () => (float[N, M] b) { b = Neg(x) }> }""")
    evaluator = ReferenceEvaluator(model, check_shape_annotations=True)
    assert_same(evaluator.run(None, {"x": X, "flag": np.array(False)}), [-X])
    with pytest.raises(shape_annotation_checker.ShapeAnnotationError, match="'N' is 2, not 3"):
        evaluator.run(None, {"x": X, "flag": np.array(True)})


def test_function_with_attributes(device):
    evaluator = ReferenceEvaluator(FUNCTIONS.functions[0], device=device)
    for amount in (1.5, np.float32(-2), 3):
        assert_same(evaluator.run(None, CASES["then"][1], {"by": amount}), [X + np.float32(amount)])


@pytest.mark.parametrize("kind", [ReferenceEvaluator, Theirs], ids=["ours", "theirs"])
def test_evaluators_as_functions(kind):
    shift = kind(FUNCTIONS.functions[0])
    evaluator = ReferenceEvaluator(FUNCTIONS.graph, {"": 18, "local": 1}, [shift, FUNCTIONS.functions[1]])
    assert evaluator.functions_["local", "Shift"] is shift
    assert_same(evaluator.run(None, CASES["functions"][1]), [X + 1.5])


def test_subclass_serves_functions_and_subgraphs():
    class Mine(ReferenceEvaluator):
        def __init__(self, proto, opsets=None, functions=None, verbose=0, new_ops=None):
            super().__init__(proto, opsets, functions, verbose, new_ops)

    functions = Mine(FUNCTIONS).functions_
    assert {key: type(each) for key, each in functions.items()} == dict.fromkeys(Theirs(FUNCTIONS).functions_, Mine)
    assert type(functions["local", "Shift"].rt_nodes_[0].then_branch) is Mine


def test_functions_in_any_order_with_defaults_and_absent_inputs(device):
    model = parse(f"""
        g (x) => (y) {{ y = local.First(x) }}
        {HEADER} First <slope: float = 0.5, unset> (x, top) => (y) {{
            a = local.Second <alpha: float = @slope> (x)
            b = local.Second <alpha: float = @unset> (a)
            y = Clip(b, , top)
        }}
        {HEADER} Second <alpha> (x) => (y) {{ y = LeakyRelu <alpha: float = @alpha> (x) }}""")
    assert_same(ReferenceEvaluator(model, device=device).run(None, {"x": X}), [np.where(X < 0, X * 0.005, X)])


def test_loop_that_never_runs(device):
    feeds = {"x": X, "trips": np.array(0), "go": np.array(True)}
    assert_same(ReferenceEvaluator(LOOP, device=device).run(None, feeds), [X])


def test_loop_that_never_runs_still_types_its_linked_body():
    model = parse(f"""
        g (x, trips) => (y) {{ y = local.Repeat <to = 11> (x, trips) }}
        {HEADER} Same (x) => (y) {{ y = Identity(x) }}
        {HEADER} Repeat <to> (x, trips) => (y) {{ y = Loop(trips, "") <body = step (i, on) => (still, out) {{
            still = Identity(on)
            same = local.Same(x)
            out = Cast <to: int = @to> (same)
        }}> }}""")
    assert_same(ReferenceEvaluator(model).run(None, {"x": X, "trips": np.array(0)}), [np.zeros((0, 2, 3))])


def test_external_data(tmp_path):
    model = onnx.ModelProto.FromString(CHAIN.SerializeToString())
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer[0].CopyFrom(make_large_tensor_proto("#w", "w", onnx.TensorProto.FLOAT, (3, 2)))
    container = make_large_model(model.graph, {"#w": weights}, opset_imports=model.opset_import)
    expected = Theirs(CHAIN).run(None, {"x": X})
    assert_same(ReferenceEvaluator(container).run(None, {"x": X}), expected)
    container.save(str(tmp_path / "model.onnx"))
    assert_same(ReferenceEvaluator(tmp_path / "model.onnx").run(None, {"x": X}), expected)
    with pytest.raises(RuntimeError, match="'#w'"):
        ReferenceEvaluator(model)


def test_results_are_the_callers_and_weights_can_be_replaced(device):
    evaluator = ReferenceEvaluator(CHAIN, device=device)
    evaluator.run(["w"], {"x": X})[0][:] = 0
    assert_same(evaluator.run(None, {"x": X}), Theirs(CHAIN).run(None, {"x": X}))
    evaluator.rt_inits_["top"] = np.array(0, np.float32)
    assert not evaluator.run(None, {"x": X})[0].any()


def test_cpu_compiles_the_nodes_around_a_custom_one(monkeypatch):
    class Relu(op_run.OpRun):
        def _run(self, x):
            return (np.abs(x),)

    evaluator = ReferenceEvaluator(CHAIN, new_ops=[Relu], device="cpu")
    for node in evaluator.rt_nodes_:
        if not isinstance(node, Relu):
            monkeypatch.setattr(node, "run", None)
    assert_same(evaluator.run(None, {"x": X}), Theirs(CHAIN, new_ops=[Relu]).run(None, {"x": X}))


def test_needs_nothing_of_onnx_reference():
    script = """
import sys, numpy
from sardonyx.compat import backend, reference
assert reference.load_op("", "Abs").eval(numpy.array(-1)) == 1
assert "onnx.reference" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("node", "second"),
    [
        ("y, i = TopK(x, n)", np.array([0])),
        ("y, i = TopK(x, n)", np.array([-1])),
        ("y = MaxUnpool <kernel_shape = [2]> (x, n)", np.array([[[0, 3]]])),
        ("y = MaxUnpool <kernel_shape = [2]> (x, n)", np.array([[[0, -1]]])),
        ("y = MaxUnpool <kernel_shape = [2]> (x, n)", np.array([[[0]]])),
        ("y = MaxUnpool <kernel_shape = [2]> (x, n)", np.array([[[0, 1]]], np.int32)),
    ],
)
def test_bad_counts_and_indices_are_refused_as_by_onnx(node, second):
    model, feeds = parse(f"(x, n) => (y) {{ {node} }}"), {"x": np.ones((1, 1, 2), np.float32), "n": second}
    with pytest.raises((ValueError, TypeError)) as theirs:
        onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    for device in ("reference", "cpu"):
        with pytest.raises(theirs.type):
            ReferenceEvaluator(model, device=device).run(None, feeds)


def test_axes_with_a_placeholder_for_a_name_may_differ():
    model = parse("(float[None, None] x) => (float[None, None] y) { y = Transpose(x) }")
    (y,) = ReferenceEvaluator(model, check_shape_annotations=True).run(None, {"x": np.ones((2, 3), np.float32)})
    assert y.shape == (3, 2)
