"""Tiny float networks, spelled as exporters spell them, so that ONNX Runtime's tools recognize their parts."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.models import parse

WIDTH, HEADS, WORDS = 32, 2, 40


@dataclass(frozen=True)
class Network:
    text: str
    opset: int
    #: `feeds(generator)` draws one batch.
    feeds: Callable

    def model(self):
        """In the text, `w<3,5>` is a new random weight of that shape, and `g<5>` one near 1."""
        generator, weights = np.random.default_rng(15), []

        def draw(match):
            shape = tuple(map(int, match[2].split(",")))
            fan_in = np.prod(shape[1:]) if len(shape) == 4 else max(shape)
            array = generator.normal(match[1] == "g", 1.5 / np.sqrt(fan_in), shape).astype(np.float32)
            weights.append(numpy_helper.from_array(array, f"weight{len(weights)}"))
            return weights[-1].name

        model = parse(re.sub(r"\b([wg])<([\d,]+)>", draw, self.text), self.opset)
        model.graph.initializer.extend(weights)
        for node in model.graph.node:
            node.name = f"{node.op_type}_{node.output[0]}"
        for tensor in model.graph.initializer:  # The tools read raw data.
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
        return onnx.shape_inference.infer_shapes(model)


def floats(*shape):
    return lambda generator: {"x": generator.standard_normal(shape, np.float32)}


def tokens(generator):
    mask = np.arange(7) < np.array([[7], [4]])
    ids = {"ids": generator.integers(0, WORDS, (2, 7)), "segments": generator.integers(0, 2, (2, 7))}
    return {**ids, "mask": mask.astype(np.int64)}


def linear(y, x, inputs=WIDTH, outputs=WIDTH):
    return f"{y}_product = MatMul({x}, w<{inputs},{outputs}>) {y} = Add(w<{outputs}>, {y}_product)"


def layer_norm(y, x):
    return f"""
        {y}_mean = ReduceMean <axes = [-1]> ({x})  {y}_centred = Sub({x}, {y}_mean)
        {y}_square = Pow({y}_centred, two)  {y}_variance = ReduceMean <axes = [-1]> ({y}_square)
        {y}_padded = Add({y}_variance, epsilon)  {y}_deviation = Sqrt({y}_padded)
        {y}_standard = Div({y}_centred, {y}_deviation)
        {y}_scaled = Mul({y}_standard, g<{WIDTH}>)  {y} = Add({y}_scaled, w<{WIDTH}>)"""


def heads(y, x, order):
    return f"""{linear(f"{y}_flat", x)}
        {y}_split = Reshape({y}_flat, by_heads)  {y} = Transpose <perm = {order}> ({y}_split)"""


CONVOLUTIONAL = Network(
    """(float[N, 3, 12, 10] x) => (float[N, 5] y) <float zero = {0}, float six = {6}> {
        stem = Conv <pads = [1, 1, 1, 1]> (x, w<8,3,3,3>, w<8>)  active = Relu(stem)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        deep = Conv <pads = [1, 1, 1, 1], group = 8> (pooled, w<8,1,3,3>, w<8>)  clipped = Clip(deep, zero, six)
        mixed = Conv(clipped, w<8,8,1,1>)  residual = Add(mixed, pooled)  leaky = LeakyRelu <alpha = 0.1> (residual)
        gate = Sigmoid(mixed)  gated = Mul(mixed, gate)
        joined = Concat <axis = 1> (leaky, gated)
        smooth = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (joined)
        features = GlobalAveragePool(smooth)  flat = Flatten(features)
        y = Gemm <transB = 1> (flat, w<5,16>, w<5>)
    }""",
    17,
    floats(4, 3, 12, 10),
)

PERCEPTRON = Network(
    f"""(float[N, 19] x) => (float[N, 7] y) <float zero = {{0}}> {{
        first = Gemm(x, w<19,{WIDTH}>, w<{WIDTH}>)  active = Tanh(first)
        {linear("second", "active")}
        positive = Greater(second, zero)  chosen = Where(positive, second, active)
        scores = MatMul(chosen, w<{WIDTH},7>)  y = Softmax(scores)
    }}""",
    13,
    floats(6, 19),
)

ENCODER = Network(
    f"""(int64[N, T] ids, int64[N, T] segments, int64[N, T] mask) => (float[N, T, {WIDTH}] y) <
        int64 time = {{1}}, int64[1] at0 = {{0}}, int64[1] at1 = {{1}}, int64[1] at2 = {{2}},
        int64[1, 8] counting = {{0, 1, 2, 3, 4, 5, 6, 7}},
        int64[4] by_heads = {{0, 0, {HEADS}, {WIDTH // HEADS}}}, int64[3] merged = {{0, 0, {WIDTH}}},
        float one = {{1}}, float two = {{2}}, float half = {{0.5}}, float root2 = {{1.4142135}},
        float root_size = {{{(WIDTH // HEADS) ** 0.5}}}, float epsilon = {{0.00001}}, float hidden = {{-10000}}
    > {{
        shape = Shape(ids)  length = Gather(shape, time)  end = Unsqueeze(length, at0)
        positions = Slice(counting, at0, end, at1, at1)
        words = Gather(w<{WORDS},{WIDTH}>, ids)  kinds = Gather(w<2,{WIDTH}>, segments)
        places = Gather(w<8,{WIDTH}>, positions)
        partial = Add(words, kinds)  embedded = Add(partial, places)
        {layer_norm("x", "embedded")}
        mask3 = Unsqueeze(mask, at1)  mask4 = Unsqueeze(mask3, at2)  kept = Cast <to = 1> (mask4)
        padding = Sub(one, kept)  penalty = Mul(padding, hidden)
        {heads("query", "x", [0, 2, 1, 3])} {heads("key", "x", [0, 2, 3, 1])} {heads("value", "x", [0, 2, 1, 3])}
        products = MatMul(query, key)  scores = Div(products, root_size)  masked = Add(scores, penalty)
        attention = Softmax <axis = 3> (masked)  mixed = MatMul(attention, value)
        swapped = Transpose <perm = [0, 2, 1, 3]> (mixed)  context = Reshape(swapped, merged)
        {linear("attended", "context")}  first_sum = Add(attended, x)
        {layer_norm("middle", "first_sum")}
        {linear("wide", "middle", outputs=48)}
        shrunk = Div(wide, root2)  error = Erf(shrunk)  shifted = Add(error, one)
        doubled = Mul(wide, shifted)  active = Mul(doubled, half)
        {linear("narrow", "active", inputs=48)}  second_sum = Add(narrow, middle)
        {layer_norm("y", "second_sum")}
    }}""",
    14,
    tokens,
)

RECURRENT = Network(
    f"""(float[T, N, 9] x) => (float[T, N, 5] y) <int64[3] merged = {{0, 0, 16}}> {{
        states = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w<2,32,9>, w<2,32,8>, w<2,64>)
        swapped = Transpose <perm = [0, 2, 1, 3]> (states)  joined = Reshape(swapped, merged)
        {linear("y", "joined", 16, 5)}
    }}""",
    14,
    floats(6, 3, 9),
)

NETWORKS = {"convolutional": CONVOLUTIONAL, "perceptron": PERCEPTRON, "encoder": ENCODER, "recurrent": RECURRENT}
