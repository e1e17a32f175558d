"""Each kind of bad model gets an error that names the cause, and one line on the command line."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import sardonyx as sx
from tests.support.command import run_command
from tests.support.models import parse, residual_stack


def text(body, opset=21, after=""):
    return parse(f"g (float[1,1,4] x) => (float y) {{ {body} }} {after}", opset).SerializeToString()


def with_weight(dims=(4,), **fields):
    model = onnx.ModelProto.FromString(text("y = Add(x, w)"))
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=dims, **fields)
    return model.SerializeToString()


def external(location, **entries):
    pairs = [{"key": key, "value": str(value)} for key, value in {"location": location, **entries}.items()]
    return with_weight(data_location=TensorProto.EXTERNAL, external_data=pairs)


def huge(*shape):
    return text(f"s = Constant<value_ints = {list(shape)}>() z = ConstantOfShape(s) y = Add(x, z)")


def huge_sparse():
    model = onnx.ModelProto.FromString(text("y = Add(x, w)"))
    values, indices = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**58, 4]))
    return model.SerializeToString()


FUNCTION = '<domain: "local", opset_import: ["" : 21, "local" : 1]> f (a) => (b) { b = local.f(a) }'
BAD = {
    "empty": (b"", "is empty"),
    "truncated": (residual_stack(4).SerializeToString()[:-300], "truncated"),
    "truncated in a large weight": (with_weight([1 << 14], raw_data=bytes(1 << 16))[:-9000], "truncated"),
    "web page": (b"\n<!DOCTYPE html>\n<html>" + b"Not found" * 9000, "web page"),
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "git lfs pull"),
    "bad text": (b"<ir_version: 10> g (float x) => (", "ONNX text"),
    "deep text": (b"<ir_version: 10> g (" + b"seq(" * 100_000, "nests"),
    "damaged name": (text("y = Relu<alpha = 1>(x)").replace(b"alpha", b"alph\xff"), "UTF-8"),
    "cycle": (text("a = Add(x, y) y = Relu(a)"), "cycle"),
    "undefined value": (text("y = Add(x, ghost)"), "reads 'ghost'"),
    "one name for two outputs": (text("y, y = Split<num_outputs = 2, axis = 2>(x)"), "computed twice"),
    "absent input": (text('y = Concat<axis = 0>(x, "", x)'), "absent"),
    "unknown operator": (text("y = Sigmod(x)"), "did you mean 'Sigmoid'"),
    "new opset": (text("y = Relu(x)", 999), "opset 999"),
    "attribute type": (text('y = Softmax<axis = "last">(x)'), "'axis' must be INT"),
    "attribute type without a schema": (text('y = com.microsoft.Tokenizer<mincharnum = "1">(x)'), "must be int"),
    "zero stride": (text("y = MaxPool<kernel_shape = [2], strides = [0]>(x)"), "strides"),
    "short data": (with_weight(raw_data=bytes(12)), "data of tensor 'w' does not fit"),
    "short list": (with_weight(float_data=[1, 2]), "data of tensor 'w' does not fit"),
    "short large data": (with_weight([1 << 15], raw_data=bytes(1 << 16)), "has 65,536 bytes, and needs 131,072"),
    "recursion": (text("y = local.f(x)", after=FUNCTION), "calls itself"),
    "huge result": (huge(2**22, 2**22, 4), "bytes of memory"),
    "huge stride": (text("y = ConvTranspose<strides = [1099511627776]>(x, x)"), "bytes of memory"),
    "huge sparse weight": (huge_sparse(), "too big"),
    "overflowing result": (huge(2**62, 2**62, 4), "bytes of memory"),
    "overflowing weight": (with_weight([2**32, 2**32]), "overflows"),
    "missing data": (external("absent.bin"), "missing"),
    "short file": (external("short.bin"), "the file has 8"),
    "offset past the end": (external("short.bin", offset=2**70), "the file has 8"),
    "outside by path": (external("../outside.bin"), "outside"),
    "outside by link": (external("link.bin"), "outside"),
    "link to itself": (external("loop.bin"), "missing"),
}


@pytest.fixture
def path(content, tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    (tmp_path / "outside.bin").write_bytes(bytes(16))
    (folder / "short.bin").write_bytes(bytes(8))
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "loop.bin").symlink_to("loop.bin")
    (folder / "model.onnx").write_bytes(content)
    return folder / "model.onnx"


@pytest.mark.parametrize(("content", "cause"), BAD.values(), ids=BAD)
class TestBadModel:
    def test_error(self, path, cause, device):
        with pytest.raises(sx.Error) as raised:
            sx.Evaluator(path, device).run(None, {"x": np.ones((1, 1, 4), np.float32)})
        assert cause in str(raised.value).replace(str(path.parent), "")

    def test_command(self, path, cause, capsys):
        status, _, message = run_command(capsys, "run", path, "--random")
        assert (status, message.count("\n")) == (2, 1)
        assert cause in message.replace(str(path.parent), "")


def test_a_fed_shape_is_checked_though_only_one_could_be_right(device):
    evaluator = sx.Evaluator(helper.make_node("Reshape", ["x", "shape"], ["y"]), device)
    with pytest.raises(sx.Error, match="cannot hold the 6 elements"):
        evaluator.run(None, {"x": np.ones((2, 3), np.float32), "shape": np.array([5])})


def test_a_sequence_is_no_tensor(device):
    with pytest.raises(sx.Error, match="cannot be a sequence"):
        sx.Evaluator(helper.make_node("Neg", ["x"], ["y"]), device).run(None, {"x": [np.ones(2, np.float32)]})


@pytest.mark.parametrize("scale", [0, -2, np.nan, np.inf])
def test_fed_scales_are_checked(scale, device):
    evaluator = sx.Evaluator(helper.make_node("Resize", ["x", "", "scales"], ["y"]), device)
    with pytest.raises(sx.Error, match="positive and finite"):
        evaluator.run(None, {"x": np.ones((2, 3), np.float32), "scales": np.float32([1, scale])})


@pytest.mark.parametrize(
    "body",
    [
        "p = Constant<value_ints = [0, 0, 1, 0, 0, 1]>() v = Constant<value_floats = [1.0, 2.0]>() y = Pad(x, p, v)",
        's = Constant<value_floats = [1.0, 1e30, 1.0]>() y = Resize(x, "", s)',
    ],
)
def test_constants_that_a_rule_chokes_on(body, device):
    with pytest.raises(sx.Error):
        sx.Evaluator(text(body), device).run(None, {"x": np.ones((1, 1, 4), np.float32)})
