"""Looking at what the cpu device made of a model."""

import numpy as np
import onnx

import sardonyx as sx
from tests.support.matching import assert_same
from tests.support.models import parse


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def model_of(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def steps(evaluator, feeds):
    """The lines of `explain`, without the summary and the step's number. Packing is part of its product."""
    lines = [" ".join(line.split()[1:]) for line in evaluator.explain(feeds).splitlines()[1:]]
    return [line for line in lines if not line.startswith("cpu pack")]


def fallbacks(evaluator, feeds):
    return [step for step in steps(evaluator, feeds) if not step.startswith("cpu")]


def assert_as_reference(evaluator, model, feeds, rtol=1e-4, atol=1e-5):
    assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), rtol, atol)
