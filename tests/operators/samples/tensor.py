import numpy as np
from onnx import numpy_helper

from tests.operators.sample import Draw, Sample, fixed

draw = Draw(20)
floats, integers = draw.floats, draw.integers
LAST = 2**63 - 1
WORDS = np.array([["a", "", "c"], ["d", "a", "f"]], object)
X = floats(2, 3)


def ints(*values):
    return np.array(values, np.int64)


def single(value):
    return np.array(value, np.float32)


def all_fixed(*vectors):
    return [None if each is None else fixed(each) for each in vectors]


MAKING = [
    Sample("Constant", [], {"value": numpy_helper.from_array(floats(3, 5))}, opset=9),
    Sample("Constant", [], {"value_ints": [2**60 + 1, -3]}),
    Sample("Constant", [], {"value_float": 0.1}),
    Sample("Constant", [], {"value_strings": ["a", "bc"]}),
    Sample("ConstantOfShape", [fixed([3, 19])]),
    Sample("ConstantOfShape", [ints(2, 0)], {"value": numpy_helper.from_array(np.int32([7]))}),
    Sample("ConstantOfShape", [fixed([], np.int64)], {"value": numpy_helper.from_array(ints(2**60 + 1))}, opset=9),
    Sample("Range", all_fixed(2**60 + 1, 2**60 + 40, 3)),
    Sample("Range", [np.array(each, np.int32) for each in (10, -9, -4)], opset=11),
    Sample("Range", [single(0.25), single(7.1), single(0.5)]),
    Sample("Range", all_fixed(5, 2, 1)),
    Sample("EyeLike", [floats(3, 19)], {"k": 2}),
    Sample("EyeLike", [integers(5, 3)], {"k": -1, "dtype": 1}, opset=9),
    Sample("Trilu", [floats(2, 5, 19)]),
    Sample("Trilu", [floats(7, 3), np.array(-2)], {"upper": 0}),
    Sample("Trilu", [integers(3, 9), fixed(2)]),
    Sample("OneHot", [integers(3, 5), fixed(7), floats(2)], {"axis": 1}),
    Sample("OneHot", [ints(2, -1), np.array(3), ints(4, 9)], {"axis": -2}),
    Sample("OneHot", [ints(1, -1), fixed(2), ints(0, 1)], opset=9, expected=[np.array([[0, 1], [0, 0]])]),
]

SHAPING = [
    Sample("Identity", [floats(3, 19)]),
    Sample("Shape", [floats(2, 0, 5)], opset=11),
    Sample("Shape", [floats(2, 3, 5, 7)], {"start": -9, "end": -1}),
    Sample("Shape", [floats()]),
    Sample("Size", [floats(3, 5)]),
    Sample("Reshape", [floats(2, 3, 10), fixed([0, -1, 5])]),
    Sample("Reshape", [floats(2, 3, 10), ints(-1, 0)], opset=7),
    Sample("Reshape", [floats(0, 3), fixed([5, 0])], {"allowzero": 1}),
    Sample("Reshape", [integers(1, 1), fixed([], np.int64)]),
    Sample("Reshape", [X], {"shape": [3, -1], "consumed_inputs": [0]}, opset=1, expected=[X.reshape(3, 2)]),
    Sample("Flatten", [floats(2, 3, 5)], {"axis": -1}),
    Sample("Flatten", [floats(2, 0, 5)], opset=9),
    Sample("Flatten", [floats(2, 3)], {"axis": 2}),
    Sample("Squeeze", [floats(1, 3, 1, 5)]),
    Sample("Squeeze", [floats(1, 3, 1), fixed([-1])]),
    Sample("Squeeze", [integers(1, 1)], {"axes": [1, 0]}, opset=11),
    Sample("Expand", [floats(3, 1), fixed([2, 1, 19])]),
    Sample("Expand", [floats(2, 1, 5), ints(3, 1)], opset=8),
    Sample("Expand", [integers(), fixed([0, 2])]),
    Sample("Tile", [floats(2, 3, 5), fixed([3, 1, 2])]),
    Sample("Tile", [floats(2, 3), ints(2, 4)], opset=7),
    Sample("Tile", [integers(2, 3), fixed([0, 2])]),
    Sample("Tile", [X, *all_fixed(single(2), single(1))], opset=1, expected=[np.hstack([X, X])]),
    Sample("DepthToSpace", [floats(2, 12, 3, 5)], {"blocksize": 2}, opset=9),
    Sample("DepthToSpace", [floats(1, 18, 2, 5)], {"blocksize": 3, "mode": "CRD"}, opset=13),
    Sample("SpaceToDepth", [floats(2, 3, 4, 10)], {"blocksize": 2}, opset=13),
]

CUTTING = [
    Sample("Concat", [floats(3, 2, 5), floats(3, 0, 5), floats(3, 7, 5)], {"axis": -2}),
    Sample("Concat", [integers(2), fixed([4, 5, 6])], {"axis": 0}),
    Sample("Concat", [WORDS, WORDS], {"axis": 1}),
    Sample("Concat", [X, X], opset=1, expected=[np.hstack([X, X])]),
    Sample("Split", [floats(3, 19), fixed([4, 0, 15])], {"axis": -1}, outputs=3),
    Sample("Split", [floats(7, 3)], {"num_outputs": 3}, outputs=3),
    Sample("Split", [floats(5, 3), ints(2, 3)], outputs=2, opset=13),
    Sample("Split", [floats(3, 10)], {"axis": 1}, outputs=2, opset=13),
    Sample("Split", [integers(5, 3)], {"split": [1, 4]}, outputs=2, opset=11),
    Sample("Slice", [floats(5, 7, 19), *all_fixed([1, -9], [LAST, -2], [0, -1])]),
    Sample("Slice", [floats(5, 19), *all_fixed([-1, 2], [-LAST, 99], None, [-2, 3])]),
    Sample("Slice", [floats(5, 19), *all_fixed([99], [3], [1], [-18])]),
    Sample("Slice", [floats(5, 7), ints(-3), ints(6), fixed([1])]),
    Sample("Slice", [floats(5, 7), *(np.int32([each]) for each in (5, 0, 1, -2))]),
    Sample("Slice", [floats(5, 7), *all_fixed([4], [2])]),
    Sample("Slice", [integers(5, 7)], {"starts": [-99, 1], "ends": [-1, 3]}, opset=9),
    Sample("Pad", [floats(3, 5, 7), fixed([0, 2, -1, 1, -2, 3]), single(1.5)]),
    Sample("Pad", [floats(3, 19), *all_fixed([2, 1], single(0.5), [-1])]),
    Sample("Pad", [floats(3, 5), ints(1, 0, 2, 3)], opset=11),
    Sample("Pad", [integers(0, 2), *all_fixed([1, 0, 1, 1], 2**60 + 1)]),
    Sample("Pad", [floats(3, 5)], {"pads": [1, 0, 0, 2], "value": 2.5}, opset=7),
    Sample("Pad", [floats(3, 7), fixed([2, -2, 1, 3])], {"mode": "reflect"}),
    Sample("Pad", [floats(3, 7), fixed([2, 4, 0, -3])], {"mode": "edge"}),
    Sample("Pad", [floats(3, 5), *all_fixed([2, 4], None, [1])], {"mode": "wrap"}),
    Sample("CenterCropPad", [floats(8, 3, 5), fixed([5, 6, 5])]),
    Sample("CenterCropPad", [floats(8, 3, 5), ints(2, 11)], {"axes": [-1, 0]}),
]

INDEXING = [
    Sample("Gather", [floats(7, 19), integers(3, 5, low=-7, high=7)]),
    Sample("Gather", [floats(3, 5, 7), integers(2, 4, low=-5, high=5, dtype=np.int32)], {"axis": -2}),
    Sample("Gather", [floats(3, 5, 7), fixed(-1)], {"axis": 1}),
    Sample("Gather", [floats(3, 5), fixed(2)], {"axis": 1}, opset=9),
    Sample("Gather", [integers(3, 5), integers(0)], {"axis": 1}),
    Sample("Gather", [WORDS[0], np.array(2)]),
    Sample("GatherElements", [floats(3, 5, 7), integers(2, 9, 6, low=-5, high=5)], {"axis": 1}),
    Sample("GatherElements", [integers(3, 19), integers(3, 2, low=0, dtype=np.int32)], {"axis": -1}, opset=11),
    Sample("GatherND", [floats(3, 5, 7), integers(4, 6, 2, low=-3, high=3)], opset=11),
    Sample("GatherND", [floats(2, 3, 5, 7), integers(2, 4, 2, low=-3, high=3)], {"batch_dims": 1}),
    Sample("GatherND", [floats(3, 5), ints(2, -1)]),
    Sample("Scatter", [floats(3, 5), np.array([[1, 3], [4, 0]]), floats(2, 2)], {"axis": 1}, opset=9),
    Sample("ScatterElements", [floats(3, 5), np.array([[1, -1, 0]]), floats(1, 3)], opset=11),
    Sample("ScatterND", [floats(3, 5, 7), np.array([[2, -1], [0, 3]]), floats(2, 7)], opset=11),
    Sample("ScatterND", [integers(5), integers(0, 1), integers(0)]),
    *(
        sample
        for each in ({"reduction": name} for name in ("add", "mul", "max", "min"))
        for sample in (
            Sample("ScatterElements", [floats(3, 5), integers(2, 7, low=-5, high=5), floats(2, 7)], each | {"axis": 1}),
            Sample("ScatterND", [floats(3, 19), integers(2, 4, 1, low=-3, high=3), floats(2, 4, 19)], each),
        )
    ),
    Sample("ScatterND", [single([2, 3]), np.array([[0], [0], [1]]), single([0, 5, 7])], {"reduction": "mul"}),
    Sample(
        "ScatterElements",
        [single([1, 2]), ints(0, 0), single([3, 5])],
        {"reduction": "mean"},
        opset=29,
        expected=[single([3, 2])],
    ),
    Sample("TensorScatter", [floats(2, 3, 7, 5), floats(2, 3, 2, 5), ints(5, 1)]),
    Sample("TensorScatter", [floats(2, 5, 3), floats(2, 4, 3), ints(3, 7)], {"mode": "circular"}),
    Sample("TensorScatter", [floats(2, 3, 5), floats(2, 3, 2)], {"axis": -1}),
    Sample("ReverseSequence", [floats(5, 3, 7), ints(5, 1, 3)]),
    Sample("ReverseSequence", [floats(2, 7), fixed([4, 0])], {"batch_axis": 0, "time_axis": 1}, opset=10),
]

SELECTING = [
    Sample("Compress", [floats(3, 5), np.array([True, False, True, True])], {"axis": -1}, opset=11),
    Sample("Compress", [floats(3, 5), fixed(draw.booleans(11))], opset=9),
    Sample("NonZero", [integers(3, 5, 7, low=0, high=2)]),
    Sample("NonZero", [floats(2, 0)]),
    Sample("Unique", [integers(3, 7, low=0, high=5)], {"sorted": 0}, outputs=4, opset=11),
    Sample("Unique", [integers(2, 9, 1, low=0, high=2)], {"axis": 1}, outputs=4, opset=11),
    Sample("Unique", [floats(5, 2)], {"axis": 0}, opset=11),
    Sample("Unique", [floats(2, 3)], opset=11),
    Sample("Unique", [WORDS], outputs=3, opset=11),
]

SAMPLES = [*MAKING, *SHAPING, *CUTTING, *INDEXING, *SELECTING]
