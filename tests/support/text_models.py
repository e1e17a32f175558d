"""The checks that apply to any model."""

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference
from tests.support.matching import assert_describes, assert_same
from tests.support.oracle import onnxruntime_results


def inferred_types(source, new_ops=()):
    model = load(source)
    return Inference(Registry(model.functions, new_ops)).graph(model.graph)


def assert_gives(model, feeds, device, expected=None):
    """The results are `expected`, or else ONNX Runtime's, and the inferred types describe them."""
    evaluator = sx.Evaluator(model, device)
    results = evaluator.run(None, feeds)
    assert_same(results, onnxruntime_results(model, feeds) if expected is None else expected)
    types, sizes = inferred_types(model), {}
    for name, value in (*feeds.items(), *zip(evaluator.output_names, results, strict=True)):
        assert_describes(types[name], value, sizes)
