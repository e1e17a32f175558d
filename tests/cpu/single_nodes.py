"""Running one node as compiled code, beside the reference."""

import numpy as np

import sardonyx as sx
from tests.cpu.plans import compiled
from tests.operators.sample import Sample


def on_both_devices(op_type, *inputs, outputs=1, opset=28, symbolic=False, **attributes):
    """The compiled results and the reference's."""
    sample = Sample(op_type, list(inputs), attributes, opset, outputs)
    model = sample.model(symbolic)
    return compiled(model).run(None, sample.feeds), sx.Evaluator(model, "reference").run(None, sample.feeds)


def assert_identical(results, expected):
    """The same types and numbers, with the same signs of zero. Any NaN equals any other."""
    for result, truth in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (truth.dtype, truth.shape)
        if result.dtype.kind not in "iub":
            result, truth = (
                np.nan_to_num(each.astype("d"), nan=0.123, posinf=np.inf, neginf=-np.inf) for each in (result, truth)
            )
            np.testing.assert_array_equal(np.signbit(result), np.signbit(truth))
        np.testing.assert_array_equal(result, truth)
