import numpy as np

from tests.operators.sample import Draw, Sample, fixed

draw = Draw(40)

FLOAT_ONLY = ["ReduceLogSum", "ReduceLogSumExp"]
ANY_NUMBER = [
    "ReduceSum",
    "ReduceProd",
    "ReduceMax",
    "ReduceMin",
    "ReduceMean",
    "ReduceL1",
    "ReduceL2",
    "ReduceSumSquare",
]
TIES = np.array([[1, 5, 5, 0, 0], [7, 2, 7, 2, 3]], np.float32)
WITH_ZEROS = np.array([[2, 0, 3, -1], [0, 4, 0, 5], [1, 2, 3, 4]], np.float32)
LONG_RUNS = draw.floats(3, 7, high=60)


def data(name, *shape):
    return draw.floats(*shape, low=0.5 if name in ("ReduceLogSum", "ReduceProd") else -1.5, high=1.5)


SAMPLES = [
    sample
    for name in ANY_NUMBER + FLOAT_ONLY
    for sample in (
        Sample(name, [data(name, 3, 5, 19), fixed([-1])]),
        Sample(name, [data(name, 3, 5, 7), np.array([2, 0])], {"keepdims": 0}),
        Sample(name, [data(name, 3, 5, 7)], {"axes": [1], "keepdims": 0}, opset=11),
        Sample(name, [data(name, 3, 7)], {"keepdims": 0}),
        Sample(name, [data(name, 3, 7), fixed([], np.int64)], {"noop_with_empty_axes": 1}),
    )
]
SAMPLES += [Sample(name, [draw.integers(3, 5, dtype=np.int32), fixed([1])]) for name in ANY_NUMBER]
SAMPLES += [Sample(name, [draw.floats(3, 0), fixed([1])]) for name in ("ReduceSum", "ReduceProd", "ReduceL1")]
SAMPLES += [
    Sample("ReduceMean", [draw.floats()]),
    Sample("ReduceMean", [draw.floats(3, 19, dtype=np.float16), fixed([1])]),
    Sample("ReduceMax", [draw.booleans(5, 2), fixed([1])]),
    Sample("ReduceMin", [draw.integers(5, 19, dtype=np.int8), fixed([0])]),
    Sample("ReduceProd", [WITH_ZEROS, fixed([1])]),
    Sample("ReduceLogSum", [draw.integers(3, 5, low=1, dtype=np.int32)], {"axes": [1]}, opset=13),
    Sample("ArgMax", [draw.floats(3, 5, 19)], {"axis": -1, "keepdims": 0}),
    Sample("ArgMax", [TIES], {"axis": 1, "select_last_index": 1}),
    Sample("ArgMax", [draw.integers(19, 3, dtype=np.int32)], opset=11),
    Sample("ArgMin", [TIES], {"axis": 1}),
    Sample("ArgMin", [draw.floats(3, 5, 7)], {"axis": 1, "select_last_index": 1, "keepdims": 0}),
    Sample("TopK", [draw.floats(3, 37), fixed([4])], outputs=2),
    Sample("TopK", [draw.integers(41, 3, low=0, high=4), np.array([7])], {"axis": 0, "largest": 0}, outputs=2),
    Sample("TopK", [draw.floats(3, 5, 2)], {"axis": 1, "k": 5}, opset=9, outputs=2),
    Sample("TopK", [draw.floats(3, 5)[:, :0], fixed([0])], outputs=2),
    Sample("CumSum", [draw.floats(3, 5, 7), fixed(1)]),
    Sample("CumSum", [draw.floats(3, 7), np.array(-1, np.int32)], {"exclusive": 1, "reverse": 1}),
    Sample("CumSum", [draw.integers(5, 3, dtype=np.int32), fixed(0)], {"exclusive": 1}, opset=11),
    Sample("CumSum", [draw.floats(0, 3), fixed(0)], {"exclusive": 1}),
    Sample("CumProd", [draw.floats(3, 7), fixed(0)]),
    Sample("CumProd", [WITH_ZEROS, fixed(1)]),
    Sample("CumProd", [WITH_ZEROS, fixed(1)], {"exclusive": 1, "reverse": 1}),
    Sample(
        "LogCumSumExp",
        [LONG_RUNS],
        {"axis": -1},
        opset=29,
        expected=[np.log(np.exp(LONG_RUNS.astype(np.float64)).cumsum(1)).astype(np.float32)],
    ),
]
