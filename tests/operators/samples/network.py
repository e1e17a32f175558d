import numpy as np

from tests.operators.sample import Draw, Fixed, Sample

draw = Draw(42)


def statistics(*shape):
    return [draw.floats(*shape), draw.floats(*shape), draw.floats(*shape), draw.floats(*shape, low=0.5)]


def labels(*shape, low=0, dtype=np.int64):
    return draw.integers(*shape, low=low, high=5, dtype=dtype)


SAMPLES = [
    sample
    for name in ("Softmax", "LogSoftmax", "Hardmax")
    for sample in (
        Sample(name, [draw.floats(3, 37)]),
        Sample(name, [draw.floats(3, 5, 19)], {"axis": 1}),
        Sample(name, [draw.floats(2, 3, 5)], opset=11),
        Sample(name, [draw.floats(3, 0)]),
    )
]
SAMPLES += [
    sample
    for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    for sample in (
        Sample(name, [draw.floats(19, 5), labels(19)]),
        Sample(name, [draw.floats(3, 5, 7), labels(3, 7, low=-1), draw.floats(5, low=0.5)], {"ignore_index": -1}),
        Sample(name, [draw.floats(3, 5, 7), labels(3, 7)], {"ignore_index": 2, "reduction": "none"}),
        Sample(name, [draw.floats(7, 5), labels(7), draw.floats(5, low=0.5)], {"reduction": "sum"}, opset=13),
    )
]
SAMPLES += [
    Sample("SoftmaxCrossEntropyLoss", [draw.floats(3, 5, 2), labels(3, 2)], outputs=2),
    Sample("Softmax", [draw.floats(3, 19, dtype=np.float16)]),
    Sample("LayerNormalization", [draw.floats(2, 3, 37), Fixed(draw.floats(37)), Fixed(draw.floats(37))]),
    Sample("LayerNormalization", [draw.floats(2, 3, 5), draw.floats(3, 5)], {"axis": 1, "epsilon": 0.1}),
    Sample("LayerNormalization", [draw.floats(3, 7), draw.floats(7), draw.floats(7)], outputs=3),
    Sample("LayerNormalization", [draw.floats(3, 19, dtype=np.float16), draw.floats(19, dtype=np.float16)]),
    Sample("RMSNormalization", [draw.floats(2, 3, 19), draw.floats(19)]),
    Sample("RMSNormalization", [draw.floats(2, 3, 5), draw.floats(3, 5)], {"axis": 1, "epsilon": 0.1}),
    Sample("BatchNormalization", [draw.floats(2, 3, 5, 7), *map(Fixed, statistics(3))]),
    Sample("BatchNormalization", [draw.floats(5, 19), *statistics(19)], {"epsilon": 0.1}, opset=9),
    Sample("BatchNormalization", [draw.floats(2, 3, 5), *statistics(3, 5)], {"spatial": 0}, opset=7),
    Sample(
        "BatchNormalization", [draw.floats(2, 3, 7), *statistics(3)], {"training_mode": 1, "momentum": 0.7}, outputs=3
    ),
    Sample("InstanceNormalization", [draw.floats(2, 3, 5, 7), draw.floats(3), draw.floats(3)]),
    Sample(
        "InstanceNormalization", [draw.floats(2, 3, 19), draw.floats(3), draw.floats(3)], {"epsilon": 0.1}, opset=11
    ),
    Sample("GroupNormalization", [draw.floats(2, 6, 5, 7), draw.floats(6), draw.floats(6)], {"num_groups": 3}),
    Sample(
        "GroupNormalization", [draw.floats(3, 10), draw.floats(10), draw.floats(10)], {"num_groups": 2, "epsilon": 0.1}
    ),
    Sample("LpNormalization", [draw.floats(3, 19)]),
    Sample("LpNormalization", [draw.floats(3, 5, 7)], {"p": 1, "axis": 1}, opset=11),
    Sample("MeanVarianceNormalization", [draw.floats(2, 3, 5, 7)], opset=13),
    Sample("MeanVarianceNormalization", [draw.floats(3, 19)], {"axes": [1]}, opset=13),
]
