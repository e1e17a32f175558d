"""Public models for the tests that are marked `hub`."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download


def download(repository, name):
    try:
        return hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def minilm(name="model"):
    return download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def piper():
    return download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def minilm_feeds(batch, length, padded=True):
    generator = np.random.default_rng(batch * 1000 + length)
    lengths = generator.integers(1, length + 1, (batch, 1)) if padded else length
    return {
        "input_ids": generator.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < lengths) * np.ones((batch, 1), np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def piper_feeds(length):
    """With both noise scales at 0, so that the result is the same in every run."""
    return {
        "input": np.random.default_rng(length).integers(1, 130, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),
    }
