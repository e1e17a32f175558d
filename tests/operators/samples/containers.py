"""The operators that make a sequence from tensors. Those that take one are in test_containers.py."""

import numpy as np

from tests.operators.sample import Draw, Sample, fixed

draw = Draw(44)

SAMPLES = [
    Sample("SequenceConstruct", [draw.floats(3, 5), draw.floats(), draw.floats(0, 7)]),
    Sample("SplitToSequence", [draw.floats(3, 5, 7)], {"axis": -2}),
    Sample("SplitToSequence", [draw.integers(5)], {"keepdims": 0}, opset=11),
    Sample("SplitToSequence", [draw.integers(3, 19), fixed(4)], {"axis": 1}),
    Sample("SplitToSequence", [draw.integers(3, 19), np.array(20, np.int32)], {"axis": 1}),
    Sample("SplitToSequence", [draw.integers(7, 3), fixed([2, 0, 5])], {"keepdims": 0}),
    Sample("SplitToSequence", [draw.integers(7, 3), np.array([1, 6])]),
]
