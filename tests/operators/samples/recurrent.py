import numpy as np

from tests.operators.sample import Draw, Sample, fixed

draw = Draw(31)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, optional="", lengths=None, opset=22, batch=3, **attributes):
    """`optional` has a letter for each optional input that is given: B, h, c and P."""
    ways, hidden = 2 if attributes.get("direction") == "bidirectional" else 1, 7
    rows = GATES[op_type] * hidden
    shapes = {"B": (ways, 2 * rows), "h": (ways, batch, hidden), "c": (ways, batch, hidden), "P": (ways, 3 * hidden)}
    bias, *rest = (draw.floats(*shape) / 2 if letter in optional else None for letter, shape in shapes.items())
    weights = [draw.floats(ways, rows, width) / 4 for width in (4, hidden)]
    inputs = [draw.floats(5, batch, 4), *weights, bias, None if lengths is None else np.int32(lengths), *rest]
    if not optional:
        inputs[1:3] = map(fixed, weights)
    while inputs[-1] is None:
        inputs.pop()
    return Sample(op_type, inputs, {"hidden_size": hidden, **attributes}, opset, 3 if op_type == "LSTM" else 2)


SAMPLES = [
    layer("RNN", opset=7),
    layer("RNN", "Bh", [5, 2, 3], direction="bidirectional", activations=["Relu", "Softsign"]),
    layer("RNN", "B", direction="reverse", clip=0.7, activations=["LeakyRelu"], activation_alpha=[0.3]),
    layer("RNN", "h", batch=1, activations=["ScaledTanh"], activation_alpha=[1.5], activation_beta=[0.4]),
    layer("GRU", opset=7),
    layer("GRU", "Bh", [2, 0, 4], direction="bidirectional"),
    layer("GRU", "Bh", [5, 1, 3], direction="reverse", linear_before_reset=1, opset=14),
    layer("GRU", "B", linear_before_reset=1, clip=0.6),
    layer("GRU", "B", activations=["HardSigmoid", "Elu"], activation_alpha=[0.3, 0.8], activation_beta=[0.4]),
    layer("LSTM", opset=7),
    layer("LSTM", "BhcP", [2, 0, 4], direction="bidirectional"),
    layer("LSTM", "Bc", [5, 1, 3], direction="reverse", input_forget=1, opset=14),
    layer("LSTM", "BcP", clip=0.5),
    layer(
        "LSTM",
        "B",
        direction="bidirectional",
        activations=["Sigmoid", "Affine", "Softplus", "HardSigmoid", "Tanh", "ThresholdedRelu"],
        activation_alpha=[0.5, 0.25, 0.05],
        activation_beta=[0.1, 0.6],
    ),
]
