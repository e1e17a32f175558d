"""Where external data may lie, and what becomes of a model whose files change."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.compat.reference import ReferenceEvaluator
from sardonyx.compat.shape_inference import infer_shapes_path
from sardonyx.formats import external_data, wire
from sardonyx.formats.load import load
from tests.support.command import run_command
from tests.support.oracle import onnxruntime_results
from tests.support.stored_models import FEEDS, gain_of, link_into_hub_cache, save_external, scaling

SIZE = 96 * 96 * 4


def with_entries(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())
    return path


def link_all(source, folder):
    folder.mkdir()
    for each in source.parent.iterdir():
        (folder / each.name).symlink_to(each)
    return folder / source.name


@pytest.fixture
def path(tmp_path):
    (tmp_path / "real").mkdir()
    return save_external(scaling(2), tmp_path / "real" / "model.onnx")


@pytest.fixture(params=["links", "hub", "hub with shared blobs", "links to the hub"])
def linked(request, path, tmp_path):
    if request.param != "links":
        path = link_into_hub_cache(scaling(2), tmp_path / "hub", shared=request.param != "hub")
    return link_all(path, tmp_path / "staged") if "links" in request.param else path


def test_linked_data_is_found(linked, tmp_path):
    assert gain_of(linked) == 2
    assert sx.compare(linked, FEEDS, ("reference", "onnxruntime")).agree
    sx.Trainer(linked, "mse", device="reference").export(tmp_path / "exported.onnx")
    assert gain_of(tmp_path / "exported.onnx") == 2


def test_linked_data_that_leads_elsewhere_is_refused(linked, tmp_path):
    (data := linked.with_name("model.onnx.data")).unlink()
    (tmp_path / "private").write_bytes(bytes(SIZE))
    data.symlink_to(tmp_path / "private")
    with pytest.raises(sx.Error, match="outside"):
        load(linked)


@pytest.mark.parametrize("name", ["token", "blobs/private/key", "models--org--other/blobs/ab12"])
def test_other_files_in_a_hub_cache_are_out_of_reach(name, tmp_path):
    path = link_into_hub_cache(scaling(2), tmp_path, shared=True)
    (foreign := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    foreign.write_bytes(bytes(SIZE))
    (data := path.with_name("model.onnx.data")).unlink()
    data.symlink_to(foreign)
    with pytest.raises(sx.Error, match="outside"):
        load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"length": 2 * SIZE}, "length of 73,728 bytes, and needs 36,864"),
        ({"length": SIZE - 4}, "length of 36,860 bytes, and needs 36,864"),
        ({"length": "many"}, "many"),
        ({"offset": -4}, "needs bytes -4"),
        ({"location": "../private"}, "outside"),
        ({"location": "{folder}/model.onnx.data"}, "absolute"),
    ],
)
def test_refused_as_by_onnx_runtime(entries, message, path, tmp_path, capsys):
    for file in (path.with_name("model.onnx.data"), tmp_path / "private"):
        file.write_bytes(bytes(2 * SIZE))
    with_entries(path, **{key: str(value).format(folder=path.parent) for key, value in entries.items()})
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnxruntime_results(str(path), FEEDS)
    for use in (load, sx.compare, sx.Trainer):
        with pytest.raises(sx.Error, match=message):
            use(path)
    assert message in run_command(capsys, "inspect", path, "-o", tmp_path / "copy.onnx").err


@pytest.mark.parametrize("content", [b"", bytes(SIZE)], ids=["truncated", "overwritten"])
def test_loaded_values_are_kept(content, path, device, tmp_path):
    model = scaling(2)
    model.graph.node[0].output[0] = "h"
    model.graph.node.append(onnx.helper.make_node("Add", ["h", "b"], ["y"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(96, np.float32), "b"))
    path = save_external(model, tmp_path / "model.onnx")
    evaluator, trainer = sx.Evaluator(path, device), sx.Trainer(path, "mse", trainable="b", device=device)
    path.with_name("model.onnx.data").write_bytes(content)
    trainer.export(tmp_path / "exported.onnx")
    assert evaluator.run(None, FEEDS)[0][0, 0] == gain_of(tmp_path / "exported.onnx") == 2


def test_one_aligned_copy_even_of_tied_weights(tmp_path):
    (tmp_path / "data").write_bytes(b"!" + np.arange(1 << 19, dtype=np.float32).tobytes())
    model = scaling(2)
    for name in "ab":
        tensor = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=[1 << 19])
        external_data.point_to(tensor, "data", 1, 4 << 19)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    tracemalloc.start()
    try:
        weights = load(path).graph.initializers
        assert tracemalloc.get_traced_memory()[1] < 1.2 * (4 << 19)
    finally:
        tracemalloc.stop()
    assert (weights["a"].ctypes.data % 64, weights["b"][-1]) == (0, (1 << 19) - 1)


def test_looking_at_structure_reads_no_weights(path, monkeypatch, capsys):
    monkeypatch.setattr(external_data, "available_memory", lambda: SIZE - 1)
    with pytest.raises(sx.Error, match="bytes of memory"):
        load(path)
    assert sx.infer_shapes(path).graph.output[0].type.tensor_type.shape.dim[1].dim_value == 96
    assert run_command(capsys, "inspect", path, "-o", path.with_name("shaped.onnx")).status == 0


def test_the_model_knows_its_files(path, tmp_path):
    files = load(link_all(path, tmp_path / "staged")).files
    assert [each.path for each in files] == [path, path.with_name("model.onnx.data")]
    assert all(os.path.samestat(each.status, each.path.stat()) for each in files)
    assert load(scaling(2)).files == ()


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_file_that_changes_while_data_is_read_is_refused(name, is_replaced, path, monkeypatch):
    def meddle(size, allocate=external_data.weight_bytes):
        content = (file := path.with_name(name)).read_bytes()
        if is_replaced:
            file.unlink()
        file.write_bytes(content)
        os.utime(file, (1, 1))
        return allocate(size)

    monkeypatch.setattr(external_data, "weight_bytes", meddle)
    with pytest.raises(sx.Error, match=f"{name}' changed while"):
        load(path)


def test_a_model_in_one_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch):
    def meddle(size, allocate=wire.weight_bytes):
        onnx.save(scaling(3), path)
        return allocate(size)

    onnx.save(scaling(2), path := tmp_path / "model.onnx")
    os.utime(path, (1, 1))
    monkeypatch.setattr(wire, "weight_bytes", meddle)
    with pytest.raises(sx.Error, match="changed while"):
        load(path)


def test_the_drop_ins_find_linked_data(linked):
    assert ReferenceEvaluator(str(linked)).run(None, FEEDS)[0][0, 0] == 2
    before = (target := linked.resolve()).read_bytes()
    infer_shapes_path(linked)
    assert (gain_of(linked), target.read_bytes()) == (2, before)
