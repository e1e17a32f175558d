"""A model with one large weight, in the layouts in which people keep it."""

import hashlib
import os

import numpy as np
import onnx

import sardonyx as sx
from tests.support.models import parse

FEEDS = {"x": np.ones((1, 96), np.float32)}


def scaling(gain):
    model = parse("(float[n, 96] x) => (float[n, 96] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(gain * np.eye(96, dtype=np.float32), "w"))
    return model


def gain_of(source):
    return sx.Evaluator(source, "reference").run(None, FEEDS)[0][0, 0]


def save_external(model, path, location=None):
    onnx.save(model, path, save_as_external_data=True, location=location or f"{path.name}.data")
    return path


def link_into_hub_cache(model, cache, shared):
    """With `shared`, the repository's blobs are links too, into a store for the whole cache."""
    repository = cache / "models--org--name"
    (snapshot := repository / "snapshots" / "0a1b" / "onnx").mkdir(parents=True)
    path = save_external(model, snapshot / "model.onnx")
    for file in list(snapshot.iterdir()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        for blob in [repository / "blobs" / digest, cache / "blobs" / digest[:2] / digest][: 1 + shared]:
            blob.parent.mkdir(parents=True, exist_ok=True)
            file.rename(blob)
            file.symlink_to(os.path.relpath(blob, file.parent))
            file = blob
    return path
