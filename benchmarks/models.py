"""The ONNX files: downloaded, or exported by PyTorch on first use and kept in the user's cache folder."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import platformdirs


@dataclass(frozen=True)
class Export:
    shape: tuple[int, ...]
    dtype: str = "float32"
    #: False picks the older TorchScript exporter, which spells the same layers differently.
    dynamo: bool = True
    #: For that exporter: whether all sizes are left open, for which it writes shape arithmetic into every layer.
    is_dynamic: bool = False


EXPORTS = {
    "mlp": Export((1, 64)),
    "resnet50": Export((1, 3, 224, 224)),
    "gpt2": Export((1, 64), "int64"),
    "mlp-32": Export((32, 64)),
    "resnet18": Export((8, 3, 224, 224)),
    "dinov2": Export((1, 3, 224, 224)),
    "mobilenet": Export((1, 3, 224, 224), dynamo=False),
    "whisper": Export((1, 80, 3000), dynamo=False),
    "unet": Export((1, 3, 128, 128)),
    "lstm": Export((1, 100, 128), dynamo=False),
    "image-decoder": Export((1, 4, 64, 64), dynamo=False),
    "narrow-layers": Export((1, 3, 256, 256), dynamo=False),
    "large-windows": Export((1, 3, 224, 224), dynamo=False),
    "lstm-batch": Export((32, 100, 128), dynamo=False),
    "deep-bert": Export((2, 32), "int64", dynamo=False, is_dynamic=True),
    "ranker": Export((16, 20), "int64", dynamo=False),
    "detector": Export((1, 3, 320, 320), dynamo=False),
    "swin": Export((1, 3, 224, 224), dynamo=False),
    "convnext": Export((1, 3, 224, 224), dynamo=False),
    "efficientnet": Export((1, 3, 224, 224)),
    "mobilevit": Export((1, 3, 256, 256), dynamo=False),
    "segformer": Export((1, 3, 256, 256)),
    "yolos": Export((1, 3, 320, 320), dynamo=False),
    "wav2vec2": Export((1, 48000)),
}
#: What ONNX Runtime's quantizers write with their defaults: the float32 model, and the form.
QUANTIZED = {
    "resnet50-qdq": ("resnet50", "QDQ"),
    "resnet50-qoperator": ("resnet50", "QOperator"),
    "mobilenet-qdq": ("mobilenet", "QDQ"),
    "detector-qdq": ("detector", "QDQ"),
    **{f"{name}-dynamic": (name, "dynamic") for name in ("minilm", "resnet50")},
}
DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def path_of(name):
    if name in DOWNLOADS:
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(*DOWNLOADS[name])
        return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(*DOWNLOADS[name])
    path = Path(platformdirs.user_cache_dir("sardonyx", ensure_exists=True), "benchmarks", f"{name}.onnx")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write = _quantize if name in QUANTIZED else _export
        write(name, partial := path.with_suffix(f".{os.getpid()}.partial.onnx"))
        partial.replace(path)
    return str(path)


def _quantize(name, path):
    from onnxruntime import quantization

    print(f"quantizing {name}", flush=True)
    source, form = QUANTIZED[name]
    if form == "dynamic":
        quantization.quantize_dynamic(path_of(source), path)
        return
    generator = np.random.default_rng(1)
    feeds = ({"x": generator.standard_normal(EXPORTS[source].shape, np.float32)} for _ in range(4))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(path_of(source), path, reader, quantization.QuantFormat[form])


def _export(name, path):
    import torch

    from benchmarks import networks

    print(f"exporting {name}", flush=True)
    export = EXPORTS[name]
    example = torch.zeros(export.shape, dtype=getattr(torch, export.dtype))
    # Unoptimized, ResNet-18 keeps its normalizations, so that both trainers learn the same weights.
    options = {"external_data": False, "optimize": name != "resnet18"} if export.dynamo else {"opset_version": 17}
    if export.is_dynamic:
        options = {"opset_version": 14, "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            networks.build(name), (example,), path, input_names=["x"], dynamo=export.dynamo, verbose=False, **options
        )
