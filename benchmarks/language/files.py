"""Each model as GenAI's int4 folder and as llama.cpp's Q4_0 file, made on first use and kept in the cache folder."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

REPOSITORIES = {f"smollm2-{size.lower()}": f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}

#: The folder with llama-bench and llama-quantize, built for this processor, and llama.cpp's source tree.
PROGRAMS, SOURCE = "LLAMA_CPP_BIN", "LLAMA_CPP_SOURCE"


class Unavailable(Exception):
    """Why a peer is left out."""


def genai_folder(model):
    def build(path):
        options = "-p", "int4", "-e", "cpu", "-c", path.parent / "cache", "--extra_options", "hf_token=false"
        _run(sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", _pretrained(model), "-o", path, *options)

    return _cached(f"{model}-int4", build)


def gguf_file(model):
    def convert(path):
        script, wide = _found(SOURCE, "convert_hf_to_gguf.py"), path.with_name("f16.gguf")
        _run(sys.executable, script, _pretrained(model), "--outtype", "f16", "--outfile", wide)
        _run(llama_program("llama-quantize"), wide, path, "Q4_0")

    return _cached(f"{model}-q4_0.gguf", convert)


def llama_program(name):
    return _found(PROGRAMS, name)


def _found(variable, name):
    if variable not in os.environ:
        raise Unavailable(f"{variable} is not set")
    if not (path := Path(os.environ[variable], name)).exists():
        raise Unavailable(f"{variable} has no {name}")
    return path


def _pretrained(model):
    import huggingface_hub

    return huggingface_hub.snapshot_download(REPOSITORIES[model], allow_patterns=["*.json", "*.txt", "*.safetensors"])


def _cached(name, write):
    path = Path(platformdirs.user_cache_dir("sardonyx"), "benchmarks", name)
    if not path.exists():
        print(f"making {name}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(partial := Path(folder, name))
            shutil.move(partial, path)
    return path


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
