"""A workload is a model and the inputs that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.models import EXPORTS

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Workload:
    model: str
    feeds: Callable[[], dict]


def tokens(batch, length):
    return {
        "input_ids": np.random.default_rng(0).integers(1000, 30000, (batch, length)),
        "attention_mask": np.ones((batch, length), np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def example(model):
    """An input like the one that `model` was exported with."""
    export, generator = EXPORTS[model], np.random.default_rng(0)
    if export.dtype == "int64":
        return {"x": generator.integers(0, 30000, export.shape)}
    return {"x": generator.standard_normal(export.shape, np.float32)}


def _phonemes():
    """With both noise scales at 0, every engine must speak the same samples."""
    return {
        "input": np.random.default_rng(0).integers(1, 130, (1, 64)),
        "input_lengths": np.array([64]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def _exported(model):
    return Workload(model, partial(example, model))


CORE = {
    "mlp": _exported("mlp"),
    "minilm-1x16": Workload("minilm", partial(tokens, 1, 16)),
    "minilm-1x128": Workload("minilm", partial(tokens, 1, 128)),
    "minilm-16x128": Workload("minilm", partial(tokens, 16, 128)),
    "resnet50": _exported("resnet50"),
    "gpt2-1x64": _exported("gpt2"),
}
OTHERS = {
    **{model: _exported(model) for model in ("dinov2", "mobilenet", "whisper", "unet", "lstm")},
    "piper": Workload("piper", _phonemes),
}
#: Hierarchical transformers, modern convolutional networks, segmentation, detection and speech, from both exporters.
ARCHITECTURES = {
    model: _exported(model)
    for model in ("swin", "convnext", "efficientnet", "mobilevit", "segformer", "yolos", "wav2vec2")
}
#: Thousands of nodes and few weights, for start-up.
DEEP_BERT = _exported("deep-bert")

#: Chosen because they are hard for Sardonyx, so their mean says nothing about models at large.
HARD = {
    model: _exported(model) for model in ("image-decoder", "narrow-layers", "large-windows", "lstm-batch", "ranker")
}
