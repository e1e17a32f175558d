"""What each program needs, and running it in a fresh process on ONNX Runtime or on the drop-in."""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

from benchmarks import models
from benchmarks.engines import JUDGE, OURS
from benchmarks.measuring import WrongResult

_PROGRAMS = Path(__file__).with_name("programs.py")
_MODULES = {OURS: "sardonyx.compat.onnxruntime", JUDGE: "onnxruntime"}
_EXPORT = "import sys; from optimum.exporters.onnx import main_export; main_export(*sys.argv[1:], do_validation=False)"


@dataclass(frozen=True)
class Library:
    #: What the program imports, and the name under which pip installs that.
    module: str
    package: str
    #: Downloads or exports the model, and returns the program's arguments.
    arguments: Callable[[], list[str | Path]] = list
    #: How far a float may be from ONNX Runtime's, besides one part in 10,000.
    atol: float = 1e-5

    @property
    def why_absent(self):
        return None if importlib.util.find_spec(self.module) else f"{self.package} is not installed"


@dataclass(frozen=True)
class Report:
    #: The results of the first call and of the last.
    results: list[dict[str, np.ndarray]]
    #: The seconds of each call after the first, and those of the whole process without these calls.
    warm: list[float]
    script: float
    log: str


def run(engine, program, arguments, seconds, **environment):
    """Runs the program, which repeats its work for `seconds`."""
    launcher = ["-m", _MODULES[engine]] if engine == OURS else []
    with tempfile.TemporaryDirectory() as folder:
        start, path = time.perf_counter(), Path(folder, "report.pickle")
        log = _python(*launcher, _PROGRAMS, path, str(seconds), program, *arguments, **environment)
        elapsed = time.perf_counter() - start
        report = pickle.loads(path.read_bytes())
    if report["engine"] != _MODULES[engine]:
        raise WrongResult(f"the program ran on {report['engine']}, not on {engine}")
    return Report([report["first"], report["last"]], report["times"], elapsed - sum(report["times"]), log)


def check(ours, theirs, library):
    for actual, expected in zip(ours.results, theirs.results, strict=True):
        for name, truth in expected.items():
            result = actual[name]
            same = partial(np.allclose, rtol=1e-4, atol=library.atol) if truth.dtype.kind == "f" else np.array_equal
            if (result.dtype, result.shape) != (truth.dtype, truth.shape) or not same(result, truth):
                raise WrongResult(f"{name}: {result!r}, not {truth!r}")


def _python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the process ended with status {done.returncode}:\n{done.stderr}")
    return done.stderr


def _minilm():
    import huggingface_hub

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        huggingface_hub.hf_hub_download(models.DOWNLOADS["minilm"][0], name)
    return [Path(models.path_of("minilm")).parents[1]]


def _voice():
    import huggingface_hub

    repository, name = models.DOWNLOADS["piper"]
    huggingface_hub.hf_hub_download(repository, f"{name}.json")
    return [models.path_of("piper")]


def _exported(repository, task):
    folder = Path(platformdirs.user_cache_dir("sardonyx"), "benchmarks", f"optimum-{Path(repository).name}")
    if not folder.exists():
        print(f"exporting {repository}", flush=True)
        _python("-c", _EXPORT, repository, unfinished := folder.with_suffix(f".{os.getpid()}.partial"), task)
        unfinished.rename(folder)
    return [folder]


_T5 = partial(_exported, "google-t5/t5-small", "text2text-generation-with-past")
_WHISPER = partial(_exported, "openai/whisper-tiny", "automatic-speech-recognition-with-past")

#: By the name of the program. Piper's samples lie between -1 and 1, and logits reach about 50.
LIBRARIES = {
    "rapidocr": Library("rapidocr", "rapidocr"),
    "fastembed": Library("fastembed", "fastembed", _minilm),
    "magika": Library("magika", "magika"),
    "silero_vad": Library("silero_vad", "silero-vad"),
    "piper": Library("piper", "piper-tts", _voice, 1e-3),
    "t5": Library("optimum", "optimum-onnx", _T5, 1e-3),
    "whisper": Library("optimum", "optimum-onnx", _WHISPER, 1e-3),
}
