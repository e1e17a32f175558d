"""Unchanged libraries give the same results on the drop-in as on ONNX Runtime.

None of them is in the test extra. Optimum needs an older transformers than the torch extra has, so it needs an
environment of its own.
"""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import hub
from tests.support.matching import assert_same

PROGRAMS = Path(__file__).with_name("library_programs.py")
EXPORT = "import sys; from optimum.exporters.onnx import main_export; main_export(*sys.argv[1:], do_validation=False)"


def needs(module, package):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"{package} is not installed")


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture
def compare(tmp_path):
    def run(*command, atol=1e-5):
        python(PROGRAMS, tmp_path / "expected", *command)
        log = python("-m", "sardonyx.compat.onnxruntime", PROGRAMS, tmp_path / "actual", *command)
        print(log)
        original, expected = pickle.loads((tmp_path / "expected").read_bytes())
        drop_in, actual = pickle.loads((tmp_path / "actual").read_bytes())
        assert (original, drop_in) == ("onnxruntime", "sardonyx.compat.onnxruntime")
        assert "the whole graph" not in log
        assert actual.keys() == expected.keys()
        assert_same([*actual.values()], [*expected.values()], rtol=1e-4, atol=atol)

    return run


@needs("rapidocr", "rapidocr")
def test_rapidocr(compare):
    compare("rapidocr")


@pytest.mark.hub
@needs("fastembed", "fastembed")
def test_fastembed(compare):
    hub.minilm()
    names = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    (folder,) = {Path(hub.download("Xenova/all-MiniLM-L6-v2", name)).parent for name in names}
    compare("fastembed", folder)


@needs("magika", "magika")
def test_magika(compare):
    compare("magika")


@pytest.mark.torch
@needs("silero_vad", "silero-vad")
def test_silero_vad(compare):
    compare("silero_vad")


@pytest.mark.hub
@needs("piper", "piper-tts")
def test_piper(compare):
    hub.download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    compare("piper", hub.piper(), atol=1e-3)  # Samples lie between -1 and 1.


@pytest.mark.hub
@pytest.mark.torch
@needs("optimum", "optimum-onnx")
@pytest.mark.parametrize(
    ("program", "repository", "task"),
    [
        ("optimum_t5", "google-t5/t5-small", "text2text-generation-with-past"),
        ("optimum_whisper", "openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    ],
    ids=["t5", "whisper"],
)
def test_optimum(compare, cache, program, repository, task):
    """The export takes a minute, so it is kept in pytest's cache."""
    folder = cache.mkdir("optimum") / Path(repository).name
    if not folder.exists():
        hub.download(repository, "config.json")
        partial = folder.with_suffix(".partial")
        python("-c", EXPORT, repository, partial, task)
        partial.rename(folder)
    compare(program, folder, atol=1e-3)  # Logits reach about 50.
