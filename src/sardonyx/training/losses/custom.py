"""Losses that the user brings: a function, an ONNX graph, or a value of the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from sardonyx.errors import InputError
from sardonyx.formats.load import Source
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType
from sardonyx.training.losses.base import Hits, Loss, label_hits
from sardonyx.training.losses.targets import checked_axis, find_class_axis, label_shape
from sardonyx.training.network import Network
from sardonyx.transforms.autodiff.loading import load_checked
from sardonyx.transforms.autodiff.portable import make_portable
from sardonyx.transforms.inference import Inference


class Custom(Loss):
    """Integer targets that lack one axis of the output are taken for labels, to report an accuracy."""

    def __init__(
        self,
        function: Callable[[Value, Value], Value],
        ignore_index: int,
        class_axis: int | None,
        declared: TensorType | None = None,
    ) -> None:
        self._function, self._declared = function, declared
        self._ignored, self._given_axis = ignore_index, class_axis
        #: The axis of the classes, counted from the end; None if the model and the target leave it open.
        self._axis: int | None = None
        self.needs_target = False

    def prepare(self, network: Network, shape: Sequence[dims.Dim] | None, target: Array) -> None:
        self._axis = None
        if self._given_axis is not None:
            self._axis = self._given_axis if shape is None else checked_axis(self._given_axis, len(shape))
        elif shape is not None and len(shape) > 1 and dtypes.is_integer(target.dtype):
            with suppress(InputError):
                self._axis = find_class_axis(network.forward(training=False).output, shape, target)

    def hits(self, scores: Array, target: Array) -> Hits | None:
        if self._axis is None or not dtypes.is_integer(target.dtype) or scores.shape[self._axis] < 2:
            return None
        is_labels = label_shape(scores.shape, self._axis, target) == target.shape
        return label_hits(scores.argmax(self._axis), target, self._ignored) if is_labels else None

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        found = super().target_type(output, target)
        return found if self._declared is None else found.with_dtype(self._declared.dtype or found.dtype)

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, None]:
        try:
            result = self._function(output, target)  # type: ignore[arg-type]
        except (TypeError, AttributeError) as error:
            if target is not None:
                raise
            raise InputError(f"the loss seems to need a target; without one it raised: {error}") from error
        if not isinstance(result, Value) or not (result.tensor.dtype is None or dtypes.is_float(result.dtype)):
            raise InputError(f"a loss must give one floating-point graph value, not {result!r}")
        return result, None


class OwnOutput(Loss):
    """The model computes its loss itself, from labels among its inputs."""

    needs_target = False

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        raise InputError("the loss is an output of the model, so labels go in the feeds and there is no target")

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, None]:
        return output, None


def from_graph(source: Source, ignore_index: int, class_axis: int | None) -> Loss:
    model, registry = load_checked(source)
    graph = model.graph
    inputs = [name for name in graph.inputs if name not in graph.initializers]
    if len(inputs) not in (1, 2) or not graph.outputs:
        raise InputError(f"a loss graph takes the model's output and a target and gives the loss, but takes {inputs}")
    if model.functions:  # The trained model's registry does not know them.
        graph, _ = make_portable(graph, Inference(registry), model.opsets)

    def inline(output: Value, target: Value | None) -> Value:
        given = dict(zip(inputs, (output, target), strict=False))
        return output.builder.inline(graph, [given.get(name) for name in graph.inputs])[0]

    declared = graph.types.get(inputs[-1])
    loss = Custom(inline, ignore_index, class_axis, declared if isinstance(declared, TensorType) else None)
    loss.needs_target = len(inputs) == 2
    return loss
