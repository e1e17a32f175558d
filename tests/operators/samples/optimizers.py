"""Expected values are the published equations."""

import numpy as np

from tests.operators.sample import Draw, Sample

draw = Draw(13)


def single(*values):
    return [np.asarray(value, np.float32) for value in values]


def adam(step, x, g, v, h):
    g = g + 0.25 * x
    v, h = 0.75 * v + 0.25 * g, 0.875 * h + 0.125 * g**2
    rate = 0.1 * np.sqrt(1 - 0.875**step) / (1 - 0.75**step) if step else 0.1
    return single(0.875 * (x - rate * v / (np.sqrt(h) + 0.5)), v, h)


def adagrad(step, x, g, h):
    g = g + 0.25 * x
    return single(x - 0.1 / (1 + step * 0.5) * g / (np.sqrt(h + g**2) + 0.125), h + g**2)


def nesterov(step, x, g, v):
    g = g + 0.25 * x
    v = 0.75 * v + (0.5 if step else 1) * g
    return single(x - 0.1 * (g + 0.75 * v), v)


def preview(op_type, equations, states, step, shapes, **attributes):
    groups = [[draw.floats(*shape, low=0.1) for _ in range(2 + states)] for shape in shapes]
    inputs = [each for kind in zip(*groups, strict=True) for each in kind]
    expected = [each for kind in zip(*(equations(step, *group) for group in groups), strict=True) for each in kind]
    return Sample(
        op_type,
        [*single(0.1), np.array(step), *inputs],
        {"norm_coefficient": 0.25, **attributes},
        outputs=len(expected),
        domain="ai.onnx.preview.training",
        expected=expected,
    )


def caffe2_adam(shape, outputs, beta1=0.9):
    x, m, v, g = inputs = [draw.floats(*shape, low=0.1) for _ in range(4)]
    m, v = beta1 * m + (1 - beta1) * g, 0.999 * v + 0.001 * g**2
    direction = np.sqrt(1 - 0.999**5) / (1 - beta1**5) * m / (np.sqrt(v) + 1e-5)
    return Sample(
        "Caffe2Adam",
        [*inputs, *single([-0.1]), np.array([4])],
        {} if beta1 == 0.9 else {"beta1": beta1},
        outputs=outputs,
        domain="sardonyx.training",
        expected=single(x - 0.1 * direction, m, v, direction)[:outputs],
    )


def adadelta(*rate):
    x, g, squares, updates = inputs = [draw.floats(3, 19, low=0.1) for _ in range(4)]
    squares = 0.75 * squares + 0.25 * g**2
    change = -g * np.sqrt((updates + 1e-6) / (squares + 1e-6))
    expected = single(x + np.prod(rate) * change, squares, 0.75 * updates + 0.25 * change**2)
    inputs += single(*rate)
    return Sample("Adadelta", inputs, {"rho": 0.75}, outputs=3, domain="sardonyx.training", expected=expected)


SAMPLES = [
    *(
        sample
        for step, shapes in ((0, [(3, 19)]), (3, [(19,), (2, 3), ()]))
        for sample in (
            preview("Adam", adam, 2, step, shapes, alpha=0.75, beta=0.875, epsilon=0.5, norm_coefficient_post=0.125),
            preview("Adagrad", adagrad, 1, step, shapes, decay_factor=0.5, epsilon=0.125),
            preview("Momentum", nesterov, 1, step, shapes, alpha=0.75, beta=0.5, mode="nesterov"),
        )
    ),
    caffe2_adam((3, 19), 3),
    caffe2_adam((19,), 4, beta1=0.5),
    caffe2_adam((), 4),
    adadelta(),
    adadelta([0.5]),
]
