"""Block-quantized weights stay packed, and give what ONNX Runtime and the reference give."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import sardonyx as sx
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.block_formats import Panels, dot_product
from sardonyx.backends.cpu.codegen.block_decoding import DecodeKernel
from sardonyx.backends.cpu.codegen.gemm_blocks import MacroKernel
from sardonyx.backends.cpu.target import chosen_target
from sardonyx.ir.routines.blocks import BlockFormat
from tests.cpu.plans import compiled, floats, kinds
from tests.cpu.stand_ins import PROCESSORS, assembly, imitate, recorded_kernels
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results

needs_dot_products = pytest.mark.skipif(not dot_product(chosen_target()), reason="this processor has no dot products")


def model_of(nodes, inputs, weights, outputs=("y",)):
    graph = helper.make_graph(
        nodes,
        "blocks",
        [helper.make_tensor_value_info(name, *declared) for name, declared in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = helper.make_opsetid("", 25), helper.make_opsetid("com.microsoft", 1)
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def matrix(k, n, bits, size, zeros=None, scale_type=np.float32):
    rng, blocks = np.random.default_rng([k, n, bits, size]), -(-k // size)
    weights = {
        "w": rng.integers(0, 256, (n, blocks, size * bits // 8), np.uint8),
        "s": (rng.standard_normal((n, blocks)) / 2**bits).astype(scale_type).astype(np.float32),
    }
    if zeros == "packed":
        weights["z"] = rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "float":
        weights["z"] = rng.uniform(0, 2**bits, (n, blocks)).astype(np.float32)
    return weights


def product(k, n, bits, size, zeros=None, scale_type=np.float32, level=0):
    weights = matrix(k, n, bits, size, zeros, scale_type) | {"bias": floats(n)}
    inputs = "x", "w", "s", "z" * bool(zeros), "", "bias"
    attributes = {"K": k, "N": n, "bits": bits, "block_size": size, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **attributes)
    return model_of([node], {"x": (onnx.TensorProto.FLOAT, ["rows", k])}, weights)


def exact_in_int8(rows, k):
    """Activations that rounding to int8 leaves as they are, since every 16 of them hold 127 times their step."""
    rng = np.random.default_rng([rows, k])
    levels = rng.integers(-127, 128, (rows, k))
    levels[:, ::16] = rng.choice([-127, 127], levels[:, ::16].shape)
    return (levels * 2.0 ** rng.integers(-9, -5, (rows, -(-k // 32))).repeat(32, 1)[:, :k]).astype(np.float32)


def assert_exact(evaluator, model, k):
    for rows in (1, 2, 3, 4, 13, 23):
        feeds = {"x": exact_in_int8(rows, k)}
        assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 1e-4, 1e-4)


FORMATS = [
    (96, 48, 4, 32, None, ml_dtypes.bfloat16),
    (70, 37, 4, 16, "packed", np.float32),
    (300, 19, 4, 128, "float", np.float16),
    (80, 33, 2, 16, "packed", np.float32),
    (128, 1, 2, 64, None, np.float32),
    (64, 70, 8, 32, "packed", np.float16),
    (1100, 16, 8, 256, None, np.float32),
]


@pytest.mark.parametrize("level", [0, pytest.param(4, marks=needs_dot_products)])
@pytest.mark.parametrize("sizes", FORMATS, ids=str)
def test_every_format(sizes, level):
    model, (k, _, bits, *_) = product(*sizes, level=level), sizes
    assert_exact(evaluator := compiled(model), model, k)
    assert kinds(evaluator, {"x": floats(3, k)})[-1] == f"{bits}-bit {'integer ' * bool(level)}gemm"


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_activations_are_rounded_only_where_the_file_allows_it(level):
    feeds = {"x": floats(5, 96)}
    expected = onnxruntime_results(product(*FORMATS[0]), feeds)
    assert_same(compiled(product(*FORMATS[0], level=level)).run(None, feeds), expected, 1e-5, 1e-5)


@needs_dot_products
def test_rounded_activations_lose_no_more_than_in_onnx_runtime():
    feeds, model = {"x": floats(40, 256) ** 3}, product(256, 64, 4, 32, level=4)
    (exact,) = sx.Evaluator(model, "reference").run(None, feeds)
    ours, theirs = (np.std(y - exact) for (y,) in (compiled(model).run(None, feeds), onnxruntime_results(model, feeds)))
    assert 0 < ours < 1.05 * theirs


@needs_dot_products
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_largest_codes_do_not_saturate(bits):
    model = product(64, 16, bits, 32, level=4)
    model.graph.initializer[0].raw_data = b"\xff" * len(model.graph.initializer[0].raw_data)
    feeds = {"x": np.repeat(np.float32([[1], [-1]]), 64, 1)}
    assert_same(compiled(model).run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 1e-5, 1e-5)


@pytest.mark.parametrize("level", [0, 4])
def test_a_bad_activation_spoils_its_own_row_only(level):
    x = exact_in_int8(5, 96)
    x[0, 3], x[1, 40], x[2], x[3] = np.nan, np.inf, 0, 1e-42
    model = product(*FORMATS[0], level=level)
    (y,), (expected,) = compiled(model).run(None, {"x": x}), sx.Evaluator(model, "reference").run(None, {"x": x})
    assert not np.isfinite(y[:2]).any()
    assert_same([y[2:]], [expected[2:]], 1e-4, 1e-4)


INSTRUCTIONS = {"AVX-512": r"vpmaddubsw\s.*zmm", "ARM": r"\sfmla\s"}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("sizes", [FORMATS[0], FORMATS[5]], ids=["4 bits", "8 bits"])
def test_other_processors(processor, sizes, monkeypatch):
    target, instruction = PROCESSORS[processor]
    model = product(*sizes, level=4)
    with monkeypatch.context() as patch:
        kernels = recorded_kernels(patch)
        assert_exact(compiled(model, target=imitate(target, patch), cache=False), model, sizes[0])
    if sizes is FORMATS[0]:
        assert all(jit.compile_kernel(each, target) for each in kernels)
        listings = (assembly(each, target) for each in kernels if isinstance(each, MacroKernel))
        assert all(re.search(INSTRUCTIONS.get(processor, instruction), each) for each in listings)


def tied_model(zeros):
    weights = matrix(64, 70, 4, 32, zeros) | {"shape": np.array([70, 32])}
    contrib, parameters = {"domain": "com.microsoft", "block_size": 32}, ["s", *["z"] * bool(zeros)]
    nodes = [
        helper.make_node("Reshape", ["w", "shape"], ["table"]),
        helper.make_node("GatherBlockQuantized", ["table", "ids", *parameters], ["rows"], **contrib),
        helper.make_node("MatMulNBits", ["rows", "w", *parameters], ["y"], K=64, N=70, **contrib),
    ]
    return model_of(nodes, {"ids": (onnx.TensorProto.INT32, ["a", "b"])}, weights, ["rows", "y"])


@pytest.mark.parametrize("zeros", [None, "packed"])
def test_a_tied_embedding_is_held_once(zeros):
    model, feeds = tied_model(zeros), {"ids": np.int32([[0, 69, -1], [-70, 17, 33]])}
    evaluator = compiled(model, cache=False)
    assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-5, 1e-5)
    assert kinds(evaluator, feeds)[-2:] == ["dequantize", "4-bit gemm"]
    assert len(evaluator._device.weights._arrays) == 1
    rows, _ = evaluator.run(None, {"ids": np.int32([[70, -71]])})
    assert not rows.any()


def test_packed_weights_are_still_there_for_other_outputs():
    model = tied_model("packed")
    evaluator, feeds = compiled(model), {"ids": np.int32([[3]])}
    evaluator.run(None, feeds)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    assert_same(evaluator.run(["w", "s", "z"], feeds), [stored[name] for name in "wsz"], 0, 0)


@pytest.mark.parametrize("sizes", [*FORMATS[1:4], (40, 600, 8, 32)], ids=str)
@pytest.mark.parametrize("shape", [{}, {"vector_bytes": 64, "vector_registers": 32}], ids=["host", "AVX-512"])
def test_the_gradient_keeps_the_weights_packed(sizes, shape):
    k, n, bits, *_ = sizes
    model, feeds = product(*sizes), {"x": floats(18, k)}
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", n]))
    gradient = {"domain": "ai.onnx.preview.training", "xs": ["x"], "y": "square"}
    model.graph.node.extend(
        [helper.make_node("Mul", ["y", "y"], ["square"]), helper.make_node("Gradient", ["x"], ["dx"], **gradient)]
    )
    model.graph.output.append(helper.make_empty_tensor_value_info("dx"))
    model.opset_import.append(helper.make_opsetid(gradient["domain"], 1))
    evaluator = compiled(model, target=replace(chosen_target(), **shape))
    y, dx = evaluator.run(None, feeds)
    unit, zero = (
        onnxruntime_results(product(*sizes), {"x": x})[0] for x in (np.eye(k, dtype="f"), np.zeros((1, k), "f"))
    )
    assert_same([dx], [2 * y @ (unit - zero).T], 1e-4, 1e-5 * abs(dx).max())
    assert {each for each in kinds(evaluator, feeds) if "gemm" in each} == {f"{bits}-bit gemm"}


SPELLINGS = {
    "MatMul": (0, 0, [("MatMul", ["x", "real"], ["y"], {})]),
    "Transpose": (1, 1, [("Transpose", ["real"], ["t"], {}), ("MatMul", ["x", "t"], ["y"], {})]),
    "Gemm": (1, 1, [("Gemm", ["x", "real", "bias"], ["y"], {"transB": 1})]),
    "blocks along N": (0, 1, [("MatMul", ["x", "real"], ["y"], {})]),
}


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [*((each, "int4") for each in SPELLINGS), *(("MatMul", each) for each in ("uint4", "int2", "int8", "uint8"))],
)
def test_blockwise_dequantize_linear(spelling, dtype, has_zeros):
    (k_axis, axis, rest), rng, limits = SPELLINGS[spelling], np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    shape = (50, 40)[:: 1 - 2 * k_axis]
    per_block = [-(-size // 16) if at == axis else size for at, size in enumerate(shape)]
    weights = {"w": shape, "z": per_block} if has_zeros else {"w": shape}
    weights = {name: rng.integers(limits.min, limits.max + 1, each).astype(dtype) for name, each in weights.items()}
    weights |= {"s": floats(*per_block) / limits.max, "bias": floats(40)}
    nodes = [helper.make_node("DequantizeLinear", ["w", "s", *["z"] * has_zeros], ["real"], axis=axis, block_size=16)]
    nodes += [helper.make_node(*each[:3], **each[3]) for each in rest]
    model, feeds = model_of(nodes, {"x": (onnx.TensorProto.FLOAT, [3, 50])}, weights), {"x": floats(3, 50)}
    evaluator = compiled(model)
    assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 1e-4, 1e-4)
    assert f"{limits.bits}-bit gemm" in kinds(evaluator, feeds)
    assert_same(evaluator.run(["w", "s"], feeds), [weights["w"], weights["s"]], 0, 0)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_a_table_of_four_bit_elements(dtype):
    codes = np.random.default_rng(0).integers(0, 16, (30, 64)) + ml_dtypes.iinfo(dtype).min
    node = helper.make_node("GatherBlockQuantized", ["w", "ids", "s"], ["y"], domain="com.microsoft", block_size=32)
    model = model_of([node], {"ids": (onnx.TensorProto.INT64, [4])}, {"w": codes.astype(dtype), "s": floats(30, 2)})
    evaluator, feeds = compiled(model), {"ids": np.array([0, 29, -3, 7])}
    assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 0, 0)
    assert kinds(evaluator, feeds) == ["dequantize"]


@pytest.mark.parametrize(("quant_type", "transposes"), [(0, 1), (1, 1), (1, 0)])
@pytest.mark.parametrize("shape", [{}, {"vector_bytes": 16}], ids=["host", "narrow vectors"])
def test_bitsandbytes_codes(quant_type, transposes, shape):
    weights = {name: each.ravel() for name, each in matrix(128, 37, 4, 64).items()}
    attributes = {"K": 128, "N": 37, "block_size": 64, "quant_type": quant_type, "transB": transposes}
    node = helper.make_node("MatMulBnb4", ["x", "w", "s"], ["y"], domain="com.microsoft", **attributes)
    model = model_of([node], {"x": (onnx.TensorProto.FLOAT, ["rows", k := 128 if transposes else 37])}, weights)
    evaluator = compiled(model, target=replace(chosen_target(), **shape))
    for feeds in ({"x": floats(rows, k)} for rows in (2, 20)):
        # With transB = 0, ONNX Runtime's CPU kernel reads beyond its input.
        expected = (
            onnxruntime_results(model, feeds) if transposes else sx.Evaluator(model, "reference").run(None, feeds)
        )
        assert_same(evaluator.run(None, feeds), expected, 1e-5, 1e-5)
        assert kinds(evaluator, feeds) == ["4-bit gemm"]
    assert_same(evaluator.run(["w"], feeds), [weights["w"]], 0, 0)


def test_the_codebook_is_permuted_with_avx_512():
    kernel = DecodeKernel(Panels(BlockFormat(4, 64, np.dtype("f"), None, tuple(range(16))), 32), transposed=False)
    assert re.search(r"vpermps\s.*zmm", assembly(kernel, replace(PROCESSORS["AVX-512"][0], features="+avx512f")))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", ["int4", "uint8"])
@pytest.mark.parametrize("activations", [None, "uint8"])
def test_weights_without_blocks(axis, dtype, activations):
    """With float activations they stay packed, and with 8-bit ones they are multiplied as integers."""
    rng, limits, shape = np.random.default_rng(0), ml_dtypes.iinfo(dtype), (200, 330)
    along = () if axis is None else (shape[axis],)
    weights = {
        name: rng.integers(limits.min, limits.max + 1, each).astype(dtype)
        for name, each in (("w", shape), ("z", along))
    }
    weights |= {"s": np.asarray(abs(floats(*along)) / limits.max), "step": np.array(0.02, "f")}
    nodes = [
        helper.make_node("DequantizeLinear", ["w", "s", "z"], ["real"], axis=axis or 0),
        helper.make_node("QuantizeLinear", ["x", "step"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "step"], ["rounded"]),
        helper.make_node("MatMul", ["rounded" if activations else "x", "real"], ["y"]),
    ]
    model, feeds = model_of(nodes, {"x": (onnx.TensorProto.FLOAT, [3, 200])}, weights), {"x": floats(3, 200)}
    evaluator = compiled(model)
    assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 1e-4, 1e-4)
    packed = "integer gemm" if activations else f"{limits.bits}-bit gemm"
    assert kinds(evaluator, feeds)[-1] == ("gemm" if axis == 0 else packed)
