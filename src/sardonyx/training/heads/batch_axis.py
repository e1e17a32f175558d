"""Opening the batch axis of a model that was exported with a fixed batch size.

Exporters write that size into the targets of Reshape nodes, and broadcast a class token over it. Shapes are inferred
for the old size and for a multiple of it, which shows the axis that holds the batch in each value. No such rewrite can
be complete, so its result is kept only if it computes what the original does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx

from sardonyx.errors import Error
from sardonyx.evaluator import Evaluator
from sardonyx.formats.container import ModelContainer
from sardonyx.formats.from_proto import ProtoReader
from sardonyx.formats.load import load
from sardonyx.formats.reading import required_inputs
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Model, Node
from sardonyx.ir.types import TensorType, Unknown, ValueType, static, type_of
from sardonyx.ops.registry import Registry
from sardonyx.shapes.random_inputs import random_feeds
from sardonyx.training.batch import fixed_size
from sardonyx.training.parameters.stored import first_output, unused_name
from sardonyx.transforms.inference import Inference

_NAME = "batch"
#: How many of the old batches make the one that the rewrite is worked out for, and checked on.
_FACTOR = 3


def with_open_batch_axis(container: ModelContainer) -> ModelContainer:
    """A copy that takes batches of any size; or `container` itself, if it does so already or cannot be made to."""
    model = load(container)
    inputs = {name: each for name, each in required_inputs(model.graph).items() if getattr(each, "shape", None)}
    sizes = set(map(fixed_size, inputs.values()))
    if len(sizes) != 1 or not (size := sizes.pop()):
        return container
    opened = container.copy()
    try:
        _Rewrite(model, opened, list(inputs), size).apply()
        return opened if _agree(container, opened, size) else container
    except (Error, Unknown):
        return container


def retain(items: Any, is_kept: Callable[[Any], bool]) -> None:
    """Filter a repeated field of a proto in place."""
    for index in reversed(range(len(items))):
        if not is_kept(items[index]):
            del items[index]


class _Rewrite:
    def __init__(self, model: Model, container: ModelContainer, inputs: list[str], size: int) -> None:
        self._graph, self._container, self._inputs, self._size = model.graph, container, inputs, size
        self._inference, self._reader = Inference(Registry(model.functions)), ProtoReader(model.opsets, TensorReader())
        self._taken = {name for each in model.graph.walk() for name in each.defined}
        self._old = self._inference.graph(model.graph)
        self._new: dict[str, ValueType] = dict(self._old)
        for name in inputs:
            declared = self._tensor(name)
            self._new[name] = declared.with_shape((size * _FACTOR, *declared.dims[1:]))
        #: Where the batch shares its axis, as in [length * batch, width]: how many elements of it lie further out.
        self._outer = dict.fromkeys(inputs, 1)

    def apply(self) -> None:
        graph = self._container.proto.graph
        protos = {first_output(node.output): node for node in graph.node}
        additions = []
        for node in self._graph.nodes:
            proto = protos[first_output(node.outputs)]
            source = next((name for name in node.inputs if self._batch_axis(name) is not None), None)
            self._outer.update(dict.fromkeys(node.outputs, self._outer.get(source or "", 1)))
            if source and not node.domain and node.op_type in ("Reshape", "Concat"):
                if node.op_type == "Reshape":
                    self._open_reshape(node, proto)
                else:
                    additions += [(proto.output[0], each) for each in self._expand_constants(node, proto, source)]
                node = self._reader.node(proto)
            self._new.update(self._inference.node(node, self._new))
        for reader, addition in additions:
            graph.node.insert(next(at for at, each in enumerate(graph.node) if reader in each.output), addition)
        for value in (*graph.input, *graph.output):
            if (axis := self._batch_axis(value.name)) is not None and value.type.tensor_type.shape.dim:
                value.type.tensor_type.shape.dim[axis].dim_param = _NAME
        read = {*self._graph.outputs, *(name for node in graph.node for name in node.input)}
        read.update(name for node in self._graph.nodes for name in node.captures)
        retain(graph.initializer, lambda tensor: tensor.name in read or tensor.name in self._graph.inputs)
        retain(graph.value_info, lambda value: value.name in read and self._batch_axis(value.name) is None)
        self._container.proto.ir_version = max(self._container.proto.ir_version, 4)

    def _open_reshape(self, node: Node, proto: onnx.NodeProto) -> None:
        """The target gets -1 on the axis into which the batch falls."""
        data, target = node.inputs
        axis = self._batch_axis(data)
        was, now = (np.ravel(getattr(types[target], "value", ())).tolist() for types in (self._old, self._new))
        if axis is None or was != now:
            return  # The target follows the batch size already.
        shape = list(map(static, self._tensor(node.outputs[0]).dims))
        outside = math.prod(map(static, self._tensor(data).dims[:axis])) * self._outer[data]
        shares = {
            at: outside // before for at in range(len(shape)) if outside % (before := math.prod(shape[:at]) or 1) == 0
        }
        fitting = [at for at, share in shares.items() if shape[at] % (share * self._size) == 0]
        if not fitting:
            raise Unknown
        # An axis of its own is best. Otherwise the batch joins the innermost that fits, short of the features.
        alone = [at for at in fitting if shape[at] == self._size]
        chosen = alone[0] if alone else max([at for at in fitting if at < len(shape) - 1] or fitting)
        shape[chosen], self._outer[node.outputs[0]] = -1, shares[chosen]
        proto.input[1] = self._constant(f"{node.outputs[0]}_shape", np.array(shape, np.int64))

    def _expand_constants(self, node: Node, proto: onnx.NodeProto, source: str) -> Iterator[onnx.NodeProto]:
        """Nodes that repeat, for each example, those of the operands that have no batch axis."""
        axis = self._batch_axis(source) or 0
        for index, name in enumerate(node.inputs):
            if self._batch_axis(name) is None:
                sizes, batch, shape, expanded = (
                    unused_name(f"{name}_{part}", self._taken) for part in ("sizes", "batch", "shape", "expanded")
                )
                first = self._constant(f"{name}_axis", np.array([axis], np.int64))
                ones = self._constant(f"{name}_ones", np.ones(self._tensor(name).rank - axis - 1, np.int64))
                for each in (
                    onnx.helper.make_node("Shape", [source], [sizes]),
                    onnx.helper.make_node("Gather", [sizes, first], [batch]),
                    onnx.helper.make_node("Concat", [batch, ones], [shape], axis=0),
                    onnx.helper.make_node("Expand", [name, shape], [expanded]),
                ):
                    self._new.update(self._inference.node(self._reader.node(each), self._new))
                    yield each
                proto.input[index] = expanded

    def _batch_axis(self, name: str) -> int | None:
        old, new = (getattr(types.get(name), "shape", None) or () for types in (self._old, self._new))
        pairs = enumerate(zip(old, new, strict=False))
        return next((axis for axis, (was, now) in pairs if isinstance(was, int) and was != now), None)

    def _tensor(self, name: str) -> TensorType:
        if not isinstance(found := self._old[name], TensorType):
            raise Unknown
        return found

    def _constant(self, wanted: str, array: Array) -> str:
        name = unused_name(wanted, self._taken)
        self._container.put(self._container.proto.graph.initializer.add(name=name), array)
        self._new[name] = type_of(array)
        return name


def _agree(original: ModelContainer, opened: ModelContainer, size: int) -> bool:
    """Whether one large batch of random inputs gives what its parts give in the original."""
    feeds = random_feeds(load(opened), {_NAME: size * _FACTOR})
    whole, judge = Evaluator(opened, "reference").run(None, feeds), Evaluator(original, "reference")
    for start in range(0, size * _FACTOR, size):
        part = {name: array[start : start + size] if array.ndim else array for name, array in feeds.items()}
        for result, expected in zip(whole, judge.run(None, part), strict=True):
            if not isinstance(expected, np.ndarray) or result.shape != (size * _FACTOR, *expected.shape[1:]):
                return False
            tolerance = 1e-2 if expected.itemsize == 2 else 1e-4
            expected = expected.astype(np.float64)
            error = np.abs(result[start : start + size] - expected).max(initial=0)
            if not error <= tolerance * np.abs(expected).max(initial=0):  # Also for NaN.
                return False
    return True
