import numpy as np

from tests.operators.sample import Draw, Fixed, Sample

draw = Draw(41)


def einsum(equation, *shapes):
    return Sample("Einsum", [draw.floats(*shape) for shape in shapes], {"equation": equation})


def grouped(transposed):
    x, weights, bias = draw.floats(5, 7), draw.floats(4, 7, 3), draw.floats(4, 3)
    groups = draw.integers(5, 2, low=0, high=4)
    expected = np.einsum("mk,mskn->msn", x, weights[groups]) + bias[groups]
    inputs = [x, weights.mT.copy() if transposed else weights, groups, bias]
    return Sample("GroupedMatMul", inputs, {"transB": transposed}, opset=29, expected=[expected])


STACK, MATRIX = draw.floats(2, 7, 3), draw.floats(7, 5)

SAMPLES = [
    Sample("MatMul", [draw.floats(13, 19), draw.floats(19, 37)]),
    Sample("MatMul", [draw.floats(2, 5, 19), Fixed(draw.floats(19, 67))], opset=9),
    Sample("MatMul", [draw.floats(2, 3, 7), draw.floats(7, 5)]),
    Sample("MatMul", [draw.floats(2, 1, 5, 7), draw.floats(3, 7, 11)]),
    Sample("MatMul", [draw.floats(5, 7), draw.floats(2, 7, 3)]),
    Sample("MatMul", [draw.floats(7), draw.floats(2, 7, 3)]),
    Sample("MatMul", [draw.floats(2, 3, 7), draw.floats(7)]),
    Sample("MatMul", [draw.floats(19), draw.floats(19)]),
    Sample("MatMul", [draw.floats(2, 3, 0), draw.floats(0, 5)]),
    Sample("MatMul", [draw.integers(3, 7, dtype=np.int32), draw.integers(7, 5, dtype=np.int32)]),
    Sample("Gemm", [draw.floats(3, 19), Fixed(draw.floats(37, 19)), Fixed(draw.floats(37))], {"transB": 1}),
    Sample(
        "Gemm", [draw.floats(7, 3), draw.floats(7, 5), draw.floats(3, 1)], {"transA": 1, "alpha": 0.5, "beta": -2.0}
    ),
    Sample("Gemm", [draw.floats(3, 7), draw.floats(7, 5)], opset=11),
    Sample("Gemm", [draw.floats(3, 7), draw.floats(7, 5), draw.floats()], opset=7),
    Sample("Gemm", [STACK, MATRIX], {"transA": 1}, opset=29, expected=[STACK.mT @ MATRIX]),
    Sample("Gemm", [MATRIX.T, MATRIX, MATRIX[0]], {"broadcast": 1}, opset=6, expected=[MATRIX.T @ MATRIX + MATRIX[0]]),
    einsum("bhqd,bhkd->bhqk", (2, 3, 5, 7), (2, 3, 11, 7)),
    einsum("...ij, ...jk", (1, 3, 5), (2, 5, 7)),
    einsum("ij,jk,kl->li", (3, 5), (5, 7), (7, 2)),
    einsum("iji->j", (3, 5, 3)),
    einsum("iij,jk->i", (3, 3, 5), (5, 7)),
    einsum("ba", (3, 5)),
    einsum("i,j", (3,), (19,)),
    einsum("i,i", (19,), (19,)),
    Sample("Einsum", [draw.integers(3, 5), draw.integers(5)], {"equation": "ij,j->i"}, opset=12),
    Sample("Det", [draw.floats(2, 3, 3)]),
    Sample("Det", [np.array([[1, 2], [2, 4]], np.float32)], opset=11),
    grouped(0),
    grouped(1),
]
