"""Finding a model's files, here and on the hub, and writing a copy of its folder."""

import fnmatch
import shutil

import huggingface_hub
import pytest

import sardonyx as sx
from sardonyx.formats.load import read_container
from sardonyx.generation.folder import open_folder
from sardonyx.generation.layout import Layout, find_layout
from tests.generation.small_models import spelled_out, write_genai, write_optimum

T5 = ["encoder_model", "decoder_model", "decoder_with_past_model"]


@pytest.mark.parametrize(
    ("stems", "chosen", "expected"),
    [
        (["onnx/model", "onnx/model_q4"], None, ["onnx/model"]),
        (["model", "model_q4"], "model_q4.onnx", ["model_q4"]),
        (["llama"], None, ["llama"]),
        (T5, None, ["decoder_with_past_model", "decoder_model", "encoder_model"]),
        ([*T5, "decoder_model_merged"], None, ["decoder_model_merged", None, "encoder_model"]),
        ([f"{stem}_q" for stem in T5], None, ["decoder_with_past_model_q", "decoder_model_q", "encoder_model_q"]),
        (
            ["encoder_model", "decoder_model_merged_q"],
            None,
            ["decoder_model_merged_q", None, "encoder_model"],
        ),
    ],
)
def test_layouts(stems, chosen, expected):
    layout = find_layout([f"{stem}.onnx" for stem in stems], "folder", chosen)
    assert layout == Layout(*(stem and f"{stem}.onnx" for stem in expected))


def test_several_models_need_a_choice():
    with pytest.raises(sx.Error, match=r"several models.*model_int8.onnx, model_q4.onnx"):
        find_layout(["model_q4.onnx", "model_int8.onnx"], "folder")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub whose one repository is a local folder. The result is where downloads go."""
    remote, local = write_optimum(tmp_path / "remote", {}), tmp_path / "local"
    write_optimum(remote / "onnx", {"model": spelled_out(), "model_q4": spelled_out()})
    for path in remote.glob("onnx/*.json"):
        path.unlink()
    (remote / "model.safetensors").touch()

    def files(repository):
        return [path.relative_to(remote).as_posix() for path in {"owner/small": remote}[repository].rglob("*.*")]

    def download(repository, allow_patterns, local_files_only=False):
        for name in {name for pattern in allow_patterns for name in fnmatch.filter(files(repository), pattern)}:
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / name, local / name)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return local


@pytest.mark.parametrize(("inside", "model"), [("", "model"), ("/onnx", "model"), ("/onnx/model_q4.onnx", "model_q4")])
def test_a_hub_name_downloads_one_variant_and_then_works_offline(hub, monkeypatch, inside, model):
    text = sx.Generator(f"owner/small{inside}").generate("Hi", 5)
    names = {path.name for path in hub.rglob("*.*")}
    assert names == {f"{model}.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"}
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository: open(hub / "no connection"))  # noqa: SIM115
    assert sx.Generator(f"owner/small{inside}").generate("Hi", 5) == text != ""


def test_a_repository_whose_only_model_lies_deeper(hub, generator):
    shutil.rmtree(hub.with_name("remote") / "onnx")
    write_genai(hub.with_name("remote") / "cpu/int4")
    assert sx.Generator("owner/small").generate("Hi", 5) == generator.generate("Hi", 5)


def test_an_unfinished_download_reports_the_hubs_error(hub, monkeypatch):
    write_optimum(hub, {})
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository: (hub / "no connection").read_text())
    with pytest.raises(sx.Error, match=r"the hub did not give it.*no connection"):
        sx.Generator("owner/small")


@pytest.mark.parametrize("inside", ["", "onnx", "onnx/model.onnx"])
def test_settings_are_found_beside_the_model_or_above_it(tmp_path, inside):
    write_genai(tmp_path / "beside/onnx")
    assert open_folder(tmp_path / "beside" / inside).path == tmp_path / "beside/onnx"
    write_optimum(tmp_path / "above", {})
    (write_optimum(tmp_path / "above/onnx", {"model": spelled_out()}) / "tokenizer.json").unlink()
    assert open_folder(tmp_path / "above" / inside).path == tmp_path / "above"


def test_a_name_that_the_hub_lacks(hub):
    with pytest.raises(sx.Error, match="'owner/large' is no folder, and the hub did not give it"):
        sx.Generator("owner/large")


@pytest.mark.parametrize("name", ["remote/typo", "./owner/small", "typo"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(sx.Error, match="there is no folder"):
        sx.Generator(name)


def test_broken_settings_are_named(tmp_path):
    (write_optimum(tmp_path, {"model": spelled_out()}) / "config.json").write_text("{")
    with pytest.raises(sx.Error, match=r"cannot read .*config\.json"):
        sx.Generator(tmp_path)


def test_a_copy_generates_the_same(folder, generator, tmp_path):
    source = open_folder(folder)
    source.write_copy(tmp_path / "copy", read_container(source.decoder))
    assert sx.Generator(tmp_path / "copy").generate("Hi", 9) == generator.generate("Hi", 9)
    with pytest.raises(sx.Error, match="the model's own folder"):
        source.check_copy(folder)
