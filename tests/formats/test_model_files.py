"""Writing a model beside other models, over an older one, and onto links."""

import errno
import os
import shutil

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.formats import model_files
from sardonyx.formats.load import read_container
from sardonyx.formats.model_files import write_model
from tests.support.command import run_command
from tests.support.matching import assert_same
from tests.support.stored_models import FEEDS, gain_of, link_into_hub_cache, save_external, scaling


def write(path, gain, external=True):
    write_model(path, read_container(scaling(gain)), external)


def listing(folder):
    return sorted(os.listdir(folder))


def test_export_keeps_the_data_of_a_renamed_source(tmp_path):
    source = save_external(scaling(2), tmp_path / "model.onnx").rename(tmp_path / "pretrained.onnx")
    trainer = sx.Trainer(source, "mse", device="reference")
    trainer.step(FEEDS["x"], 0 * FEEDS["x"])
    for _ in range(3):
        trainer.export(tmp_path / "model.onnx", external_data=True)
    assert listing(tmp_path) == ["model.onnx", "model.onnx.1.data", "model.onnx.data", "pretrained.onnx"]
    assert gain_of(source) == 2
    assert gain_of(tmp_path / "model.onnx") == pytest.approx(trainer.predict(FEEDS["x"])[0, 0])


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("name", ["best.onnx", "model.onnx.bak", "copy"])
@pytest.mark.parametrize("copy", [shutil.copy, os.link])
def test_data_stays_while_a_copy_of_the_old_model_names_it(copy, name, external, tmp_path):
    write(path := tmp_path / "model.onnx", 2)
    copy(path, tmp_path / name)
    write(path, 3, external)
    assert (gain_of(path), gain_of(tmp_path / name)) == (3, 2)


@pytest.mark.parametrize("suffix", [".json", ".textproto", ".onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_a_neighbour_in_a_text_form_keeps_its_data(suffix, tmp_path):
    write(path := tmp_path / "model.onnx", 2)
    onnx.save(onnx.load(path, load_external_data=False), tmp_path / f"copy{suffix}")
    write(path, 3)
    assert (tmp_path / "model.onnx.data").exists()


def test_a_neighbour_that_names_the_data_in_a_subgraph_keeps_it(tmp_path):
    write(path := tmp_path / "model.onnx", 2)
    branch = onnx.load(path, load_external_data=False).graph
    node = onnx.helper.make_node("If", ["c"], ["y"], then_branch=branch)
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [])), tmp_path / "merged.onnx")
    write(path, 3)
    assert (tmp_path / "model.onnx.data").exists()


def test_only_the_replaced_models_own_data_goes(tmp_path):
    write(path := tmp_path / "model.onnx", 2)
    (tmp_path / "model.onnx.7.data").write_bytes(bytes(1 << 20))
    (tmp_path / "latest.onnx").symlink_to("model.onnx")
    write(path, 3)
    assert listing(tmp_path) == ["latest.onnx", "model.onnx", "model.onnx.1.data", "model.onnx.7.data"]
    write(path, 4, external=False)
    assert listing(tmp_path) == ["latest.onnx", "model.onnx", "model.onnx.7.data"]
    assert gain_of(tmp_path / "latest.onnx") == 4


def test_data_of_another_name_is_never_deleted(tmp_path):
    write(save_external(scaling(2), tmp_path / "model.onnx", "model.safetensors"), 3)
    assert listing(tmp_path) == ["model.onnx", "model.onnx.data", "model.safetensors"]


def test_a_neighbour_whose_data_is_missing_does_not_get_ours(tmp_path):
    other = save_external(scaling(2), tmp_path / "model.onnx").rename(tmp_path / "other.onnx")
    (tmp_path / "model.onnx.data").unlink()
    write(tmp_path / "model.onnx", 3)
    with pytest.raises(sx.Error, match="missing"):
        gain_of(other)


def test_a_model_is_not_written_over_data(tmp_path):
    path = save_external(scaling(2), tmp_path / "model.onnx")
    with pytest.raises(sx.Error, match="holds the external data"):
        write(tmp_path / "model.onnx.data", 3, external=False)
    assert gain_of(path) == 2


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_a_link_is_replaced_and_its_target_kept(folder, external, tmp_path):
    (tmp_path / folder).mkdir(exist_ok=True)
    target = save_external(scaling(2), tmp_path / folder / "v1.onnx")
    (link := tmp_path / "latest.onnx").symlink_to(target)
    write(link, 3, external)
    assert (gain_of(link), gain_of(target)) == (3, 2)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_export_into_a_hub_cache_leaves_its_blobs(shared, external, tmp_path):
    path = link_into_hub_cache(scaling(2), tmp_path, shared)
    blobs = {each: each.read_bytes() for each in tmp_path.glob("**/blobs/**/*") if each.is_file()}
    trainer = sx.Trainer(path, "mse", device="reference")
    trainer.step(FEEDS["x"], 0 * FEEDS["x"])
    trainer.export(path, external)
    assert blobs == {each: each.read_bytes() for each in blobs}
    assert gain_of(path) == pytest.approx(trainer.predict(FEEDS["x"])[0, 0])


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_leaves_the_previous_model_and_nothing_else(failing, tmp_path, monkeypatch):
    def replace(source, destination, calls=[], replace=os.replace):  # noqa: B006
        calls.append(destination)
        if len(calls) > failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, destination)

    write(path := tmp_path / "model.onnx", 2)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(sx.Error, match="No space left"):
        write(path, 3)
    assert (listing(tmp_path), gain_of(path)) == (["model.onnx", "model.onnx.data"], 2)


def test_ctrl_c_just_after_the_rename_leaves_the_new_model_whole(tmp_path, monkeypatch):
    def replace(source, destination, replace=os.replace):
        replace(source, destination)
        if destination == path:
            raise KeyboardInterrupt

    write(path := tmp_path / "model.onnx", 2)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        write(path, 3)
    assert gain_of(path) == 3


def test_the_data_of_a_private_model_is_private(tmp_path):
    (path := tmp_path / "model.onnx").touch(0o600)
    write(path, 2)
    assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o600}


def test_onnx_reads_back_every_element_type(tmp_path):
    numbers = np.random.default_rng(0).integers(0, 2, 2049).astype(np.float32)
    codes = set(onnx.helper.get_all_tensor_dtypes()) - {onnx.TensorProto.STRING}
    arrays = {f"t{code}": numbers.astype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in codes}
    model = scaling(2)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    write_model(tmp_path / "model.onnx", read_container(model), external=True)
    for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer[1:]:
        assert onnx.numpy_helper.to_array(tensor).tobytes() == arrays.pop(tensor.name).tobytes()
    assert not arrays


class TestInspectOutput:
    def test_beside_the_model_it_shares_the_data(self, tmp_path, capsys):
        path = save_external(scaling(2), tmp_path / "model.onnx")
        for output in (tmp_path / "shaped.onnx", path):
            assert run_command(capsys, "inspect", path, "-o", output).status == 0
            assert gain_of(output) == 2
        assert listing(tmp_path) == ["model.onnx", "model.onnx.data", "shaped.onnx"]

    def test_beside_links_it_loads(self, tmp_path, capsys):
        (tmp_path / "real").mkdir()
        real = save_external(scaling(2), tmp_path / "real" / "model.onnx")
        (staged := tmp_path / "staged").mkdir()
        for each in real.parent.iterdir():
            (staged / each.name).symlink_to(each)
        before = real.read_bytes()
        for output in (staged / "shaped.onnx", staged / "model.onnx"):
            assert run_command(capsys, "inspect", staged / "model.onnx", "-o", output).status == 0
            assert gain_of(output) == 2
        assert real.read_bytes() == before

    def test_too_large_for_one_file_it_gets_data_of_its_own(self, tmp_path, capsys, monkeypatch):
        monkeypatch.setattr(model_files, "LARGEST_PROTO", 2000)
        path = save_external(scaling(2), tmp_path / "model.onnx")
        (output := tmp_path / "elsewhere" / "shaped.onnx").parent.mkdir()
        assert run_command(capsys, "inspect", path, "-o", output).status == 0
        assert listing(output.parent) == ["shaped.onnx", "shaped.onnx.data"]
        assert_same(sx.Evaluator(output, "reference").run(None, FEEDS), [2 * FEEDS["x"]])
