"""Seeded damage to small valid models: to their bytes, to their structure, and to what they are fed."""

import contextlib
import random
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from tests.operators.sample import all_samples
from tests.random_graphs.generator import generate
from tests.support.node_cases import node_cases

INTEGERS = (
    *range(-4, 9),
    0,
    0,
    1,
    -1,
    17,
    64,
    255,
    1000,
    2**31 - 1,
    2**31,
    -(2**31),
    2**40,
    2**62,
    2**63 - 1,
    -(2**63),
)
FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.7, -100.0, 1e-30, 1e30, np.inf, -np.inf, np.nan)
RANDOM_GRAPH = "a random graph"
_LARGEST_ORIGINAL = 30_000


class Mutant(NamedTuple):
    description: str
    serialized: bytes
    feeds: dict


@cache
def originals():
    """The standard's cases, and the samples of operators."""
    standard = [Mutant(name, case.serialized, case.feeds) for name, case in node_cases().items()]
    samples = [
        Mutant(name, sample.model(symbolic).SerializeToString(), sample.feeds)
        for name, sample in all_samples().items()
        for symbolic in (False, True)
    ]
    return [[each for each in pool if _is_small(each)] for pool in (standard, samples)]


def _original(draw, seed):
    """Multiples of 3 are for the standard's cases, so that they keep their meaning when samples are added."""
    if seed % 3 < 2:
        return draw.choice(originals()[seed % 3])
    model, runs = generate(seed)
    return Mutant(RANDOM_GRAPH, model.SerializeToString(), draw.choice(runs))


@cache
def _operator_names():
    return sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def mutant(seed):
    draw = random.Random(seed)
    name, serialized, feeds = _original(draw, seed)
    if draw.random() < 0.15:
        return Mutant(f"{name}, bytes", _damage_bytes(draw, serialized), feeds)
    model, feeds = onnx.ModelProto.FromString(serialized), dict(feeds)
    changes = draw.choices(_CHANGES, k=draw.choice((1, 1, 2, 2, 3)))
    for change in changes:
        with contextlib.suppress(LookupError, ValueError, TypeError, OverflowError):  # It does not apply here.
            change(draw, model, feeds)
    if draw.random() < 0.4:
        _freeze(draw, model, feeds)
    return Mutant(", ".join((name, *(each.__name__[1:] for each in changes))), model.SerializeToString(), feeds)


def _damage_bytes(draw, serialized):
    data = bytearray(serialized)
    for _ in range(draw.choice((1, 1, 1, 2, 4))):
        at, kind = draw.randrange(len(data) + 1), draw.random()
        if kind < 0.8:
            data[at : at + 1] = bytes([draw.randrange(draw.choice((8, 128, 256)))])
        elif kind < 0.9:
            data[at:at] = draw.randbytes(draw.randint(1, 8))
        else:
            del data[at : at + draw.choice((1, 4, len(data)))]
    return bytes(data)


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _graphs(attribute.g)


def _node(draw, model):
    return draw.choice([node for graph in _graphs(model.graph) for node in graph.node])


def _edit(draw, items, pool):
    at, kind = draw.randrange(len(items) + 1), draw.random()
    if kind < 0.15 or not items:
        items.insert(at, draw.choice(pool))
    elif kind < 0.3:
        del items[at - 1]
    else:
        items[at - 1] = draw.choice(pool)


def _attribute(draw, model, feeds):
    node = _node(draw, model)
    if not node.attribute or draw.random() < 0.3:
        with contextlib.suppress(onnx.defs.SchemaError):
            name, formal = draw.choice(sorted(onnx.defs.get_schema(node.op_type, node.domain).attributes.items()))
            if all(name != each.name for each in node.attribute):
                node.attribute.add(name=name, type=int(formal.type))
    attribute = draw.choice(node.attribute)
    if draw.random() < 0.08:
        node.attribute.remove(attribute)
    elif draw.random() < 0.04:
        attribute.type = draw.randrange(15)
    elif attribute.type == AttributeProto.INTS:
        _edit(draw, attribute.ints, INTEGERS)
    elif attribute.type == AttributeProto.FLOATS:
        _edit(draw, attribute.floats, FLOATS)
    elif attribute.type == AttributeProto.STRINGS:
        _edit(draw, attribute.strings, (b"", b"\xff", *attribute.strings))
    elif attribute.type == AttributeProto.STRING:
        _edit(draw, letters := list(attribute.s), b"a.,->(\xff" + attribute.s)
        attribute.s = bytes(letters)
    elif attribute.type == AttributeProto.TENSOR:
        attribute.t.CopyFrom(numpy_helper.from_array(_other_array(draw, numpy_helper.to_array(attribute.t))))
    else:
        attribute.i, attribute.f = draw.choice(INTEGERS), draw.choice(FLOATS)


def _wiring(draw, model, feeds):
    node = _node(draw, model)
    names = [name for graph in _graphs(model.graph) for each in graph.node for name in (*each.input, *each.output)]
    _edit(draw, node.input if draw.random() < 0.75 else node.output, ("", "new", *names))


def _operator(draw, model, feeds):
    _node(draw, model).op_type = draw.choice(_operator_names())


def _opset(draw, model, feeds):
    draw.choice(model.opset_import).version = draw.randint(0, 30)


def _interface(draw, model, feeds):
    graph = draw.choice(list(_graphs(model.graph)))
    _edit(draw, values := list(side := draw.choice((graph.input, graph.output))), (*graph.input, *graph.output))
    del side[:]
    side.extend(values)


def _weight(draw, model, feeds):
    tensor = draw.choice(model.graph.initializer)
    if draw.random() < 0.15:
        _edit(draw, tensor.dims, INTEGERS)
    elif draw.random() < 0.05:
        tensor.data_type = draw.randrange(30)
    else:
        tensor.CopyFrom(numpy_helper.from_array(_other_array(draw, numpy_helper.to_array(tensor)), tensor.name))


def _feed(draw, model, feeds):
    declared = draw.choice([each for each in model.graph.input if isinstance(feeds.get(each.name), np.ndarray)])
    array = feeds[declared.name] = _other_array(draw, feeds[declared.name])
    shape = draw.choice((array.shape, [None] * array.ndim, None))
    declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape))


def _one_size(draw, model, feeds):
    """Changes a size in all inputs at once, so that they are likely still to fit together."""
    arrays = {name: value for name, value in feeds.items() if isinstance(value, np.ndarray)}
    old, new = draw.choice([size for each in arrays.values() for size in each.shape]), draw.choice((0, 1, 2, 7, 17, 33))
    for declared in model.graph.input:
        if (array := arrays.get(declared.name)) is not None:
            feeds[declared.name] = np.resize(array, [new if size == old else size for size in array.shape])
            declared.type.tensor_type.ClearField("shape")


def _freeze(draw, model, feeds):
    """Makes some inputs weights, which a compiler treats quite differently."""
    for declared in list(model.graph.input):
        if isinstance(feeds.get(declared.name), np.ndarray) and draw.random() < 0.5:
            with contextlib.suppress(NotImplementedError):  # Strings that resizing padded with zeros.
                model.graph.initializer.append(numpy_helper.from_array(feeds[declared.name], declared.name))
                model.graph.input.remove(declared)
                del feeds[declared.name]


def _other_array(draw, array):
    kind = draw.random()
    if kind < 0.4 or array.dtype == object:
        _edit(draw, shape := list(array.shape), (0, 1, 1, 2, 3, 5, 17))
        return np.resize(array, shape)
    with np.errstate(all="ignore"):
        if kind < 0.48:
            return array.astype(draw.choice(("f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?")))
        array = array.copy()
        value = np.array(draw.choice(INTEGERS if array.dtype.kind in "iu" else FLOATS)).astype(array.dtype)
    array.flat[draw.choice(range(array.size))] = value
    return array


def _is_small(case):
    return len(case.serialized) + sum(getattr(value, "nbytes", 0) for value in case.feeds.values()) < _LARGEST_ORIGINAL


_CHANGES = (*[_attribute, _feed] * 5, *[_weight, _one_size] * 2, _wiring, _operator, _opset, _interface)
