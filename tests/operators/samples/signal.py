import numpy as np
from onnx import TensorProto

from tests.operators.sample import Draw, Sample, fixed

draw = Draw(43)


def mel(bands, length, rate, lower, upper):
    return Sample(
        "MelWeightMatrix", [*map(fixed, (bands, length, rate)), *(fixed(each, "f") for each in (lower, upper))]
    )


SAMPLES = [
    Sample("DFT", [draw.floats(3, 7, 1)]),
    Sample("DFT", [draw.floats(2, 5, 3, 2)], opset=17),
    Sample("DFT", [draw.floats(2, 5, 3, 2), fixed(8), fixed(-3)], {"inverse": 1}),
    Sample("DFT", [draw.floats(2, 11, 1), fixed(4, np.int32)], {"onesided": 1}),
    Sample("DFT", [draw.floats(2, 3, 7, 1, dtype=np.float64), None, np.array(2)], {"onesided": 1}),
    Sample("DFT", [draw.floats(3, 5, 2)], {"onesided": 1, "inverse": 1}),
    Sample("DFT", [draw.floats(2, 4, 3, 2), fixed(7)], {"onesided": 1, "inverse": 1, "axis": 1}, opset=19),
    Sample("STFT", [draw.floats(2, 29, 1), fixed(3), draw.floats(8)]),
    Sample("STFT", [draw.floats(2, 19, 1), np.array(5), None, np.array(6)], {"onesided": 0}),
    Sample("STFT", [draw.floats(1, 19, 2), fixed(4, np.int32), None, fixed(4, np.int32)], {"onesided": 0}),
    *(
        Sample(f"{name}Window", [size], attributes, opset=17)
        for name in ("Hann", "Hamming", "Blackman")
        for size, attributes in (
            (np.array(11), {}),
            (fixed(6, np.int32), {"periodic": 0, "output_datatype": TensorProto.DOUBLE}),
        )
    ),
    mel(5, 64, 16000, 50, 7000),
    mel(80, 400, 16000, 0, 8000),
    mel(13, 31, 8000, 300, 3000),
]
