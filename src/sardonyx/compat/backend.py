"""`onnx.backend.base.Backend` on Sardonyx. The module itself is a backend too, as onnx's test runner expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import onnx
from onnx.backend import base

from sardonyx.errors import InputError, UnsupportedError
from sardonyx.evaluator import Evaluator

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, evaluator: Evaluator, *orders: Sequence[str]) -> None:
        """A list of inputs follows the evaluator's input names, or whichever of `orders` is as long as it."""
        self.evaluator = evaluator
        self._orders = {len(order): order for order in (*orders, evaluator.input_names)}
        self._outputs = base.namedtupledict("Outputs", evaluator.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. `inputs` is a list, a dict by name, or a single array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) not in self._orders:
                raise InputError(f"{len(values)} inputs were given for {self.evaluator.input_names}")
            inputs = dict(zip(self._orders[len(values)], values, strict=True))
        return self._outputs(*self.evaluator.run(None, inputs))


class Backend(base.Backend):
    """ONNX's only device here is "CPU". The keyword `engine` picks the Sardonyx device that serves it."""

    #: The default for that keyword: "cpu" or "reference".
    engine: ClassVar[str] = "cpu"

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the device, the opsets and all the operators are supported."""
        try:
            cls._evaluator(model, device, {**kwargs, "engine": "reference"})
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Of the keywords, `engine`, `threads` and `new_ops` are used."""
        declared = [each.name for each in model.graph.input] if isinstance(model, onnx.ModelProto) else None
        return BackendRep(cls._evaluator(model, device, kwargs), *([declared] if declared else ()))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """One node, in the opset that the keyword `opset_version` names or else in the newest."""
        opsets = {node.domain: kwargs["opset_version"]} if "opset_version" in kwargs else None
        evaluator = cls._evaluator(node, device, kwargs, opsets)
        return BackendRep(evaluator, list(filter(None, node.input))).run(inputs)

    @classmethod
    def _evaluator(
        cls, source: Any, device: str, options: Mapping[str, Any], opsets: Mapping[str, int] | None = None
    ) -> Evaluator:
        if not cls.supports_device(device):
            raise UnsupportedError(f"device {device!r} is not supported; the only one is 'CPU'")
        engine = options.get("engine", cls.engine)
        return Evaluator(source, engine, options.get("threads"), opsets, new_ops=options.get("new_ops"))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
