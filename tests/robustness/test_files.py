"""Models as they are found on disk."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import sardonyx as sx
from sardonyx.comparison.preparation import open_case
from sardonyx.formats.container import ModelContainer
from sardonyx.formats.load import load
from tests.support.matching import assert_same
from tests.support.models import parse

X = np.float32([1, 2, 3])
TEXT = '# Doubles.\n<ir_version: 10, opset_import: ["" : 21]>\ng (float[3] x) => (float[3] y) {\n  y = Add(x, x)\n}\n'


def holding(arrays):
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    return helper.make_model(
        helper.make_graph([], "g", [], [onnx.ValueInfoProto(name=each) for each in arrays], weights)
    )


def external_model(graph, dims, location, offset=0):
    model = parse(graph)
    entries = [{"key": "location", "value": location}, {"key": "offset", "value": str(offset)}]
    model.graph.initializer.add(
        name="w", data_type=TensorProto.FLOAT, dims=dims, data_location=TensorProto.EXTERNAL, external_data=entries
    )
    return model.SerializeToString()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text(encoding, newline, tmp_path):
    (path := tmp_path / "le modèle.onnxtxt").write_text(TEXT, encoding, newline=newline)
    assert_same(sx.Evaluator(path, "reference").run(None, {"x": X}), [X + X])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("padding", [0, 20_000])
def test_text_in_another_encoding_is_refused(encoding, padding, tmp_path):
    (path := tmp_path / "model.onnxtxt").write_text(f"{TEXT}# Modèle{' ' * padding}\n", encoding)
    with pytest.raises(sx.Error, match="as UTF-8"):
        load(path)


def test_large_and_small_weights_of_every_type(tmp_path):
    codes = set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING}
    numbers = np.random.default_rng(0).integers(0, 2, 99_999).astype(np.float32)
    arrays = {
        f"{code} {size}": numbers[:size].astype(helper.tensor_dtype_to_np_dtype(code))
        for code in codes
        for size in (3, len(numbers))
    }
    onnx.save(holding(arrays), path := tmp_path / "model.onnx")
    loaded = load(path).graph.initializers
    path.write_bytes(bytes(path.stat().st_size))  # The arrays must not depend on the file.
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        assert (loaded[name].dtype, loaded[name].tobytes()) == (array.dtype, array.tobytes())


def test_loading_holds_one_aligned_copy_of_the_weights(tmp_path):
    onnx.save(holding({name: np.ones(1 << 19, np.float32) for name in "abcd"}), path := tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        weights = load(path).graph.initializers
        assert tracemalloc.get_traced_memory()[1] < 1.1 * path.stat().st_size
    finally:
        tracemalloc.stop()
    assert {array.ctypes.data % 64 for array in weights.values()} == {0}


def test_external_data_in_a_hub_cache(tmp_path, device):
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshots" / "0a1b" / "onnx"
    blobs.mkdir()
    folder.mkdir(parents=True)
    (blobs / "1").write_bytes(external_model("g (float[3] x) => (float[3] y) { y = Mul(x, w) }", [3], "data", 1))
    (blobs / "2").write_bytes(b"!" + X.tobytes())
    (folder / "model.onnx").symlink_to("../../../blobs/1")
    (folder / "data").symlink_to("../../../blobs/2")
    assert_same(sx.Evaluator(folder / "model.onnx", device).run(None, {"x": X}), [X * X])
    assert open_case(folder / "model.onnx", ()).model.graph.initializer[0].raw_data == X.tobytes()

    (blobs / "2").rename(tmp_path / "private")
    (blobs / "2").symlink_to("../private")
    with pytest.raises(sx.Error, match="outside"):
        sx.Evaluator(folder / "model.onnx", device)


def test_data_beyond_4_gigabytes(tmp_path):
    offset = 5 << 30
    (tmp_path / "model.onnx").write_bytes(external_model("g () => (float[3] y) { y = Neg(w) }", [3], "data", offset))
    with (tmp_path / "data").open("wb") as file:  # A sparse file: only its end takes room.
        file.seek(offset)
        file.write(X.tobytes())
    assert_same(sx.Evaluator(tmp_path / "model.onnx", "reference").run(None, {}), [-X])


def test_a_weight_over_4_gigabytes(device):
    rows = 400_000_000
    table = np.zeros((rows, 3), np.float32)  # Only the pages that are touched take memory.
    table[-1] = X
    model = ModelContainer(parse("g (int64[2] i) => (float[2,3] y) { r = Gather(w, i) y = Neg(r) }"))
    model.put(model.proto.graph.initializer.add(name="w"), table)
    assert_same(sx.Evaluator(model, device).run(None, {"i": [rows - 1, 7]}), [-np.stack([X, 0 * X])])


def test_nodes_out_of_order_and_weights_listed_as_inputs(device):
    model = parse("g (float[3] x, float[3] w = {1, 2, 3}) => (float[3] y) { y = Neg(s) s = Add(x, w) }", 8)
    model.ir_version = 3
    evaluator = sx.Evaluator(model, device)
    assert evaluator.input_names == ["x"]
    assert_same(evaluator.run(None, {"x": X}), [-2 * X])


def test_more_data_files_than_a_process_may_have_open(tmp_path):
    resource = pytest.importorskip("resource", reason="only Unix limits open files this way")
    names = [f"w{index}" for index in range(400)]
    model = parse(f"g () => (float[1] y) {{ y = Sum({', '.join(names)}) }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32([1]), name) for name in names)
    onnx.save(
        model, path := tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )
    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, most))
    try:
        assert sx.Evaluator(path, "reference").run(None, {})[0] == 400
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (usual, most))
