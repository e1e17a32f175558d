"""Quantized operators: exact sums, exact rounding, straight-through gradients and packed formats."""

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import sardonyx as sx
from sardonyx.ops.quantization.gguf_blocks import FORMATS
from tests.operators.sample import Draw, Sample, fixed
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_session


def run(sample, device="reference"):
    return sx.Evaluator(sample.model(), device).run(None, sample.feeds)


def test_dynamic_quantization_is_onnxruntimes_to_the_bit(device):
    draw = Draw(1)
    model = Sample("DynamicQuantizeLinear", [draw.floats(1)], outputs=3).model(symbolic=True)
    ours, theirs = sx.Evaluator(model, device), onnxruntime_session(model)
    for spread in np.geomspace(1e-4, 1e4, 40):
        feeds = {"x0": draw.floats(4001, low=-spread * draw.generator.random(), high=spread)}
        assert_same(ours.run(None, feeds), theirs.run(None, feeds), 0, 0)


@pytest.mark.parametrize("terms", [259, 40001])
@pytest.mark.parametrize(
    ("op_type", "shapes"), [("MatMulInteger", [(1, -1), (-1, 1)]), ("ConvInteger", [(1, -1, 1)] * 2)]
)
def test_sums_are_exact_and_wrap(op_type, shapes, terms, device):
    (result,) = run(Sample(op_type, [np.full(terms, 255, np.uint8).reshape(shape) for shape in shapes]), device)
    assert result.item() == np.int64(terms * 255**2).astype(np.int32)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("q = QuantizeLinear<axis = 3>(x, s, z) y = DequantizeLinear<axis = 3>(q, s, z)", 1),
        ("q, t, p = DynamicQuantizeLinear(x) y = DequantizeLinear(q, t, p)", 1),
        ("q, t, p = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, p) f = Cast<to = 1>(m) y = Mul(f, t)", [3, 7]),
        ("q, t, p = DynamicQuantizeLinear(x) m = ConvInteger(q, k, p) f = Cast<to = 1>(m) y = Mul(f, t)", 5),
        (
            "q = QuantizeLinear(x, r, o) m = QLinearMatMul(q, r, o, w, r, o, r, o) y = DequantizeLinear(m, r)",
            [1.5, 3.5],
        ),
        ("q = QuantizeLinear(x, r, o) m = QLinearConv(q, r, o, k, r, o, r, o) y = DequantizeLinear(m, r)", 2.5),
    ],
)
def test_gradients_pass_straight_through(body, expected, device):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]> g (float[1, 1, 3, 2] x) => (float[1, 1, 3, 2] y)
        <float[2] s = {{0.1, 0.3}}, int8[2] z = {{1, -2}}, float r = {{0.5}}, uint8 o = {{0}},
         uint8[2, 2] w = {{1, 2, 3, 4}}, uint8[1, 1, 1, 1] k = {{5}}> {{ {body} }}""")
    x = Draw(2).floats(1, 1, 3, 2)
    (grad,) = sx.Evaluator(sx.grad(model, "y", ["x"]), device).run(["x_grad"], {"x": x})
    assert_same(grad, np.full_like(x, expected))


@pytest.mark.parametrize("name", FORMATS)
def test_packed_formats_decode_as_in_onnx(name):
    block = FORMATS[name]
    payload = Draw(3).integers(64 * sum(block.layout), low=0, high=256, dtype=np.uint8)
    sample = Sample("DequantizePacked", [payload], {"format": name, "shape": [32, 2 * block.elements]}, opset=29)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(sample.model()).run(None, sample.feeds)
    assert_same(run(sample), expected, 0, 0)


@pytest.mark.parametrize("storage", [onnx.TensorProto.UINT8, onnx.TensorProto.UINT32])
@pytest.mark.parametrize(("radix", "size"), [(2, 1), (256, 1), (3, 5), (16, 2), (2, 62), (255, 7)])
def test_packing_follows_big_integers_and_unpacks(radix, size, storage):
    codes = Draw(4).integers(71, 2, low=0, high=radix, dtype=np.uint8)
    attributes, width = {"radix": radix, "group_size": size, "axis": 0}, (radix**size - 1).bit_length()
    (words,) = run(Sample("Pack", [codes], attributes | {"output_type": storage}, opset=29))
    number = sum(int(code) * radix ** (place % size) << place // size * width for place, code in enumerate(codes[:, 1]))
    assert int.from_bytes(words[:, 1].tobytes(), "little") == number
    assert_same(run(Sample("Unpack", [words, fixed(71)], attributes, opset=29)), [codes])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("QuantizeLinear", [np.ones((2, 3), np.float32), np.ones(2, np.float32)], {}, "3 and 2"),
        ("DequantizeLinear", [np.ones((2, 9), np.int8), np.ones((2, 2), np.float32)], {"block_size": 4}, "3 and 2"),
        ("Pack", [np.uint8([9])], {"bits": 3}, "below 8"),
        ("Unpack", [np.uint8([9]), np.array(3)], {"bits": 3}, "2 and 1"),
        ("DequantizePacked", [np.uint8([9])], {"format": "gguf:q4_0", "shape": [32]}, "18 and 1"),
    ],
)
def test_bad_input_is_named(op_type, inputs, attributes, message, device):
    with pytest.raises(sx.Error, match=message):
        run(Sample(op_type, inputs, attributes, opset=29), device)
