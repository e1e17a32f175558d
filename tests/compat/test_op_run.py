"""Operators written in the manner of onnx.reference. Each test runs with either package's base classes."""

import numpy as np
import onnx
import onnx.reference.op_run
import onnx.reference.ops
import pytest
from onnx import helper
from onnx.defs import OpSchema
from onnx.reference.ops import _op

import sardonyx as sx
from sardonyx.compat.reference import ReferenceEvaluator, RuntimeContextError, _conventions, load_op, op_run
from tests.compat.models import BRANCH, HEADER, X, parse
from tests.support.matching import assert_same

Theirs = onnx.reference.ReferenceEvaluator


@pytest.fixture(params=[op_run, onnx.reference.op_run], ids=["ours", "theirs"])
def bases(request):
    return request.param


def define(bases, name, run, domain="local", **fields):
    return type(name, (bases.OpRun,), {"op_domain": domain, "_run": run, **fields})


def run(text, *new_ops, device="reference", **feeds):
    return ReferenceEvaluator(parse(text), new_ops=new_ops, device=device).run(None, {"x": X, **feeds})


def test_custom_operator(bases, device):
    scale = define(bases, "Scale", lambda self, x, alpha=None: (x * alpha + self.alpha, 3.0))
    ignored = define(bases, "Scale", None)
    text = "g (x) => (y, n) { a = Neg(x)  b, n = local.Scale <alpha = 2.0> (a)  y = Abs(b) }"
    assert_same(run(text, scale, ignored, device=device), [np.abs(2 - 2 * X), np.array(3.0)])


def test_attributes_have_onnx_forms():
    tensor = onnx.numpy_helper.from_array(X)
    given = {"i": 1, "f": 0.1, "s": "é", "ints": [1, 2], "floats": [0.5], "strings": ["a"], "t": tensor, "ts": [tensor]}
    node = helper.make_node("Any", ["x"], ["y"], domain="local", **given)
    ours = ReferenceEvaluator(node, new_ops=[define(op_run, "Any", None)]).rt_nodes_[0]
    theirs = Theirs(node, new_ops=[define(onnx.reference.op_run, "Any", None)]).rt_nodes_[0]
    assert ours.attributes_names_ == theirs.attributes_names_
    assert [repr(getattr(ours, name)) for name in given] == [repr(getattr(theirs, name)) for name in given]
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))


def test_defaults_come_from_a_schema(bases):
    default = OpSchema.Attribute("by", helper.make_attribute("by", 4.0), "")
    schema = OpSchema("Scale", "local", 1, attributes=[default])
    scale = define(bases, "Scale", lambda self, x, by: (x * by,), op_schema=schema)
    elu = define(bases, "Elu", lambda self, x, alpha: (x + alpha,), domain="")
    assert_same(run("g (x) => (y) { a = local.Scale(x)  y = Elu(a) }", scale, elu), [X * 4 + 1])


@pytest.mark.parametrize(
    ("returned", "kind", "text"),
    [
        (X, TypeError, "tuple"),
        ((), ValueError, "any result"),
        (((X,),), TypeError, "tuple"),
        (({1},), TypeError, "set"),
    ],
)
def test_bad_results(bases, returned, kind, text):
    with pytest.raises(kind, match=text) as raised:
        run("g (x) => (y) { y = local.Bad(x) }", define(bases, "Bad", lambda self, x: returned))
    assert isinstance(raised.value, sx.Error) or bases is not op_run


def test_class_without_run(bases):
    with pytest.raises(TypeError, match="abstract"):
        run("g (x) => (y) { y = local.Bad(x) }", type("Bad", (bases.OpRun,), {"op_domain": "local"}))


def test_override_reaches_subgraphs_and_its_errors_pass(bases, device):
    def negate(self, x):
        if not x.size:
            raise ZeroDivisionError("mine")
        return (x * 10,)

    evaluator = ReferenceEvaluator(BRANCH, new_ops=[define(bases, "Neg", negate, "")], device=device)
    assert_same(evaluator.run(None, {"x": X, "flag": np.array(False)}), [X * 10])
    with pytest.raises(ZeroDivisionError, match="mine"):
        evaluator.run(None, {"x": X[:0], "flag": np.array(False)})


def test_linked_attribute(bases):
    text = f"""g (x) => (y) {{ a = local.F <k = 2.0> (x)  y = local.F <k = 3.0> (a) }}
        {HEADER} F <k> (x) => (y) {{ y = local.Scale <by: float = @k> (x) }}"""
    assert_same(run(text, define(bases, "Scale", lambda self, x, by: (x * by,))), [X * 6])


def test_subgraph_attribute(bases, device):
    def twice(self, x, body, context, attributes):
        assert isinstance(body, ReferenceEvaluator)
        for _ in range(2):
            (x,) = self._run_body({**context, body.input_names[0]: x})
        return (x,)

    text = "g (x) => (y) { n = Neg(x)  y = local.Twice(x) <body = step (a) => (b) { b = Mul(a, n) }> }"
    assert_same(run(text, define(bases, "Twice", twice, need_context=lambda self: True), device=device), [X**3])


@pytest.mark.parametrize(
    ("call", "inner"), [("Softsign(x)", "Abs"), ("Celu <alpha = 2.0> (x)", "Elu"), ("LogSoftmax <axis = 0> (x)", "Exp")]
)
def test_expansion(bases, call, inner):
    calls = []

    def record(self, x, **attributes):
        calls.append(inner)
        return (load_op("", inner).eval(x, **attributes),)

    text = f"g (float[2, 3] x) => (y) {{ y = {call} }}"
    expanded = type(parse(text).graph.node[0].op_type, (bases.OpRunExpand,), {})
    assert_same(run(text, expanded, define(bases, inner, record, "")), run(text))
    assert calls == [inner]


def test_override_reaches_operators_that_onnx_composes(bases):
    assert_same(run("g (x) => (y) { y = Mish(x) }", define(bases, "Tanh", lambda self, x: (x * 0 + 2,), "")), [X * 2])


def test_create_and_eval(capsys):
    def use(load):
        celu = load("", "Celu")
        node = celu.create(alpha=0.5, verbose=2)
        values = [*node.run(X), celu.eval(X, alpha=0.5), *load("", "TopK").eval(X, np.array([2]))]
        return values, (node.alpha, node.onnx_node, list(node.input), capsys.readouterr().out)

    (ours, our_facts), (theirs, their_facts) = use(load_op), use(onnx.reference.ops.load_op)
    assert_same(ours, theirs)
    assert our_facts == their_facts


def test_built_in_can_be_subclassed_and_changed():
    class Elu(load_op("", "Elu")):
        def _run(self, x, alpha):
            return super()._run(x, alpha=alpha * 3)

    assert_same(run("g (x) => (y) { y = Elu(x) }", Elu), run("g (x) => (y) { y = Elu <alpha = 3.0> (x) }"))
    node = load_op("", "LeakyRelu").create(alpha=0.5)
    node.run(X)
    node.alpha = 1.0
    assert_same(node.run(X), [X])


def test_load_op_gives_each_version_its_meaning():
    assert_same(load_op("", "Clip", 6).eval(X, min=0.0, max=1.0), X.clip(0, 1))
    assert_same(load_op("", "Softmax", 11).eval(X, axis=0).sum(keepdims=True), np.ones((1, 1), np.float32))


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (("", "Nothing"), {}),
        (("local", "Abs"), {}),
        (("", "Abs"), {"expand": True}),
        (("", "Celu", 12), {"expand": True}),
    ],
)
def test_load_op_errors(arguments, options):
    with pytest.raises(Exception) as expected:
        onnx.reference.ops.load_op(*arguments, **options)
    with pytest.raises(sx.Error) as raised:
        load_op(*arguments, **options)
    assert isinstance(raised.value, expected.type)
    assert isinstance(raised.value, RuntimeContextError) == (expected.type.__name__ == "RuntimeContextError")


def test_facts_hold_for_the_installed_onnx():
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == "":
            try:
                theirs = onnx.reference.ops.load_op("", schema.name, schema.since_version, evaluator_cls=Theirs)
            except onnx.reference.op_run.RuntimeContextError:
                theirs = None
            except RuntimeError:  # onnx.reference lacks this operator or this version.
                continue
            assert (schema.name in _conventions.COMPOSED) == (not isinstance(theirs, type))
            if isinstance(theirs, type):
                assert load_op("", schema.name, schema.since_version).__name__ == theirs.__name__
                assert (schema.name in _conventions.UNARY) == issubclass(theirs, _op.OpRunUnary)
                assert (schema.name in _conventions.BINARY) == issubclass(theirs, _op.OpRunBinary)
