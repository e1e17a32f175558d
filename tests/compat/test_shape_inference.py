"""The drop-in for onnx.shape_inference. Each test also runs on the original, which confirms what it expects."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

import sardonyx as sx
from sardonyx.compat import shape_inference
from tests.support.annotations import shapes
from tests.support.models import parse, residual_stack


@pytest.fixture(params=[shape_inference, onnx.shape_inference], ids=["ours", "onnx"])
def module(request):
    return request.param


def tensor(*shape, element=TensorProto.FLOAT):
    return helper.make_tensor_type_proto(element, shape)


def outputs(module, op_type, inputs, types, data=None):
    node = helper.make_node(op_type, inputs, ["out"])
    return module.infer_node_outputs(onnx.defs.get_schema(op_type), node, types, data)["out"]


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [((None, 2), (2,), (None, 2)), (("n", "m"), (1, "n", "m"), (1, "n", "m")), (("x", 2), ("y", 2), (None, 2))],
)
def test_unknown_dimensions(module, left, right, expected):
    assert outputs(module, "Add", ["a", "b"], {"a": tensor(*left), "b": tensor(*right)}) == tensor(*expected)


@pytest.mark.parametrize(
    ("inputs", "second", "error"),
    [
        (["a"], tensor(3), ValidationError),
        (["a", "b"], tensor(3, element=TensorProto.UINT8), ValidationError),
        (["a", "b"], tensor(2), InferenceError),
        (["a", "c"], tensor(3), KeyError),
    ],
)
def test_errors_of_a_node(module, inputs, second, error):
    with pytest.raises(error) as caught:
        outputs(module, "Add", inputs, {"a": tensor(3), "b": second})
    assert module is not shape_inference or error is KeyError or isinstance(caught.value, sx.Error)


def test_absent_inputs_and_input_data(module):
    assert outputs(module, "Clip", ["x", "", "max"], {"x": tensor("n", 2), "max": tensor()}) == tensor("n", 2)
    types = {"x": tensor(6, 2), "to": tensor(2, element=TensorProto.INT64)}
    data = {"to": numpy_helper.from_array(np.array([3, -1]))}
    assert outputs(module, "Reshape", ["x", "to"], types, data) == tensor(3, 4)


def test_scan_infers_through_a_body_that_reads_outer_values(module):
    body = onnx.parser.parse_graph(
        "body (state, row) => (next, item) { next = Identity(state) item = Add(row, outer) }"
    )
    node = helper.make_node("Scan", ["first", "rows"], ["last", "items"], body=body, num_scan_inputs=1)
    types = {"first": tensor(3), "rows": tensor("steps", 1), "outer": tensor(2)}
    found = module.infer_node_outputs(
        onnx.defs.get_schema("Scan", 9), node, types, opset_imports=[helper.make_opsetid("", 9)]
    )
    assert found == {"last": tensor(3), "items": tensor("steps", 2)}


def test_functions_take_attributes_and_absent_inputs(module):
    function = onnx.parser.parse_function("""<domain: "my", opset_import: ["" : 18]>
        f <to> (x, low, high) => (y) { clipped = Clip(x, low, high) y = Cast <to: int = @to> (clipped) }""")
    attributes = [helper.make_attribute("to", TensorProto.INT32)]
    found = module.infer_function_output_types(function, [tensor("n"), onnx.TypeProto(), tensor()], attributes)
    assert found == [tensor("n", element=TensorProto.INT32)]
    with pytest.raises(InferenceError):
        module.infer_function_output_types(function, [tensor("n"), tensor(element=TensorProto.INT8)], attributes)


MODELS = {
    "computed shape": "(float[a, 4] x, float[b] y) => (z) { size = Shape(x) z = Expand(one, size) }",
    "sum of names": "(float[a, ?] x, float[b, ?] y) => (z) { c = Concat <axis = 0> (x, y) z = Relu(c) }",
    "declared name": "(float[a] x) => (float[b] z) <float[unk__0] y> { y = Relu(x) z = Relu(y) }",
    "false declaration": "(float[2] x) => (float[3] z) { z = Relu(x) }",
    "clash": "(float[2] x, float[3] y) => (z, r) { z = Add(x, y) r = Relu(x) }",
    "mixed types": "(float[2] x, int32[2] y) => (z) { z = Add(x, y) }",
    "branches of two ranks": """(bool c, float[2] x, float[2, 3] y) => (z) { z = my.Pick(c, x, y) }
        <domain: "my", opset_import: ["" : 20]> Pick (c, x, y) => (z) {
            z = If(c) <then_branch = a () => (p) { p = Relu(x) }, else_branch = b () => (q) { q = Relu(y) }>
        }""",
    "fault in a dead branch": """(float x) => (z) { z = my.Pick(x) }
        <domain: "my", opset_import: ["" : 20]> Pick (x) => (z) {
            c = Constant <value = bool {0}> ()
            z = If(c) <then_branch = a () => (p) { p = Softmax(x) }, else_branch = b () => (q) { q = Relu(x) }>
        }""",
    "unknown operator": "(float[2] x) => (z) <float[5] y> { y = my.Mystery(x) z = Relu(y) }",
}


@pytest.mark.parametrize("name", MODELS)
def test_models_come_out_as_from_onnx_in_every_mode(name):
    model = parse(MODELS[name])
    model.opset_import.add(domain="my", version=1)
    model.graph.initializer.append(numpy_helper.from_array(np.ones((), np.float32), "one"))

    def outcome(module, flags):
        try:
            return shapes(module.infer_shapes(model, *flags).graph)
        except InferenceError:
            return "refused"

    for flags in itertools.product((False, True), repeat=3):
        assert outcome(shape_inference, flags) == outcome(onnx.shape_inference, flags), flags


HUGE = 2**63 - 1
REFUSED = {
    "a sum beyond int64": f"(float[{HUGE}] x) => (y) {{ y = Concat <axis = 0> (x, x) }}",
    "a product beyond int64": f"(float[{HUGE}] x) => (y) <int64[1] n = {{3}}> {{ y = Tile(x, n) }}",
    "too many elements": f"(float[{HUGE}, 4] x) => (y) <int64[2] to = {{-1, 8}}> {{ y = Reshape(x, to) }}",
    "padding beyond int64": f"(float[1, 1, {HUGE}] x) => (y) {{ y = MaxPool <kernel_shape = [3], pads = [1, 1]> (x) }}",
    "values beyond int64": f"(float[{HUGE}] x) => (y) {{ n = Shape(x) y = Add(n, n) }}",
    "an unknown reduction": '(float[2] x, int64[1] i) => (y) { y = ScatterElements <reduction = "sum"> (x, i, x) }',
    "a mean of booleans": '(bool[2] x, int64[2] i) => (y) { y = ScatterElements <reduction = "mean"> (x, i, x) }',
    "a digit in an equation": '(float[2, 2] x) => (y) { y = Einsum <equation = "i1->i"> (x) }',
    "weights of another rank": "(float[1, 1, 4, 4] x, float[1, 1, 3] w) => (y) { y = Conv(x, w) }",
    "empty index tuples": "(float[2, 2] x, int64[3, 0] i) => (y) { y = GatherND(x, i) }",
    "a range of vectors": "() => (y) <int64[1] one = {1}> { y = Range(one, one, one) }",
    "a zero point of another type": """(uint8[2, 2] x, float s, int8 z) => (y) {
        y = QLinearMatMul(x, s, z, x, s, z, s, z)
    }""",
}


@pytest.mark.parametrize("name", REFUSED)
def test_strict_mode_refuses_what_other_modes_leave_without_a_shape(module, name):
    model = parse(REFUSED[name], onnx.defs.onnx_opset_version())
    with pytest.raises(InferenceError):
        module.infer_shapes(model, strict_mode=True, data_prop=True)
    assert shapes(module.infer_shapes(model).graph)["y"] in (None, [1])


def test_the_first_grid_sample_takes_a_volume(module):
    model = parse("(float[1, 2, 3, 4, 5] x, float[1, 2, 2, 2, 3] grid) => (y) { y = GridSample(x, grid) }", 16)
    assert shapes(module.infer_shapes(model, strict_mode=True).graph)["y"] == [1, 2, 2, 2, 2]


@pytest.mark.parametrize("call", ["LayerNormalization(x, x)", "Scale(x)"])
def test_early_and_retired_operators_stay_unknown(module, call):
    model = parse(f"(float[2] x) => (y) {{ y = {call} }}", 14)
    assert shapes(module.infer_shapes(model, strict_mode=True).graph).get("y") is None


@pytest.mark.parametrize("version", [-1, 2**31, 2**32 + 13])
def test_an_opset_number_out_of_range_is_refused(module, version):
    model = parse("(float[2] x) => (y) { y = Relu(x) }")
    model.opset_import[0].version = version
    with pytest.raises(InferenceError):
        module.infer_shapes(model)


def test_paths(module, tmp_path):
    source, target = tmp_path / "model.onnx", tmp_path / "inferred.onnx"
    onnx.save(residual_stack(2), source, save_as_external_data=True, size_threshold=0)
    module.infer_shapes_path(source, target)
    assert shapes(onnx.load(target).graph)["tanh1_out"] == ["batch", 8]
    assert not onnx.load(source).graph.value_info
    module.infer_shapes_path(str(source))
    assert source.read_bytes() == target.read_bytes()
    with pytest.raises(TypeError):
        module.infer_shapes(str(source))
    with pytest.raises(TypeError):
        module.infer_shapes_path(onnx.load(source))
