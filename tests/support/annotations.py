"""Reading an annotated model as a user would: its dimensions are text, and Python evaluates them."""

import math
import re
from fractions import Fraction

FUNCTIONS = {"floor": math.floor, "Min": min, "Max": max}


def shapes(graph):
    """The declared shape of each value, or None where the rank is unknown."""
    tensors = {info.name: info.type.tensor_type for info in (*graph.input, *graph.value_info, *graph.output)}
    return {
        name: [dim.dim_param or dim.dim_value for dim in tensor.shape.dim] if tensor.HasField("shape") else None
        for name, tensor in tensors.items()
    }


def names_in(dim):
    return set(re.findall(r"[A-Za-z_]\w*", str(dim))) - FUNCTIONS.keys()


def evaluate(dim, sizes):
    return eval(str(dim), FUNCTIONS | {name: Fraction(sizes[name]) for name in names_in(dim)})


def assert_holds(model, values):
    """Every shape that `model` declares is that of the value in one run. A name takes the first size that it meets."""
    declared = {name: shape for name, shape in shapes(model.graph).items() if shape is not None and name in values}
    pairs = [(name, *pair) for name, shape in declared.items() for pair in zip(shape, values[name].shape, strict=True)]
    sizes = {dim: size for _, dim, size in reversed(pairs) if str(dim).isidentifier()}
    for name, dim, size in pairs:
        assert evaluate(dim, sizes) == size, f"{name} is {values[name].shape}, not {declared[name]}, with {sizes}"
    return len(declared)
