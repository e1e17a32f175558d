from tests.operators.sample import Draw, Sample, fixed

draw = Draw(1)

SAMPLES = [
    Sample("Transpose", [draw.floats(3, 5, 19)]),
    Sample("Transpose", [draw.floats(2, 3, 5, 19)], {"perm": [0, 3, 1, 2]}, opset=11),
    Sample("Transpose", [draw.integers(0, 7)]),
    Sample("Unsqueeze", [draw.floats(3, 19), fixed([-1, 0])]),
    Sample("Unsqueeze", [draw.floats()], {"axes": [0, 1]}, opset=11),
]
