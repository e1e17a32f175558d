"""What lowering knows of each value: its type, its elements if they are constant, and where it lies in memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter
from sardonyx.ir import algebra, dims
from sardonyx.ir.constants import Constant, Initializers
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import DType
from sardonyx.ir.types import SMALL, TensorType, Unknown, ValueType, type_of
from sardonyx.transforms.inference import TypedBuilder


class Values:
    def __init__(self, builder: TypedBuilder, element_types: Collection[DType], sizes: Mapping[str, int]) -> None:
        """Types and constants are shared with `builder`. `sizes` has the symbols that the inputs determine."""
        self.types = builder.types.maps[0]
        self.tensors: dict[str, Tensor] = {}
        #: Small constants, and those that are no tensors, are evaluated at once. Weights wait until they are needed.
        self._evaluated, self._weights = builder.constants.maps[0], Initializers({})
        builder.constants.maps.append(self._weights)
        self._element_types, self._sizes = element_types, sizes
        self._settled_dims: dict[Dim, Dim | None] = {}

    def define(self, name: str, value: Any) -> None:
        """Makes `name` a constant. `value` is a `Constant`, or anything that a run could produce."""
        if isinstance(value, Constant) and value.size > SMALL and not value.dtype.hasobject:
            self._weights.constants[name], self.types[name] = value, TensorType(value.dtype, value.shape)
        else:
            value = value.evaluate() if isinstance(value, Constant) else value
            self._evaluated[name], self.types[name] = value, type_of(value)

    def place(self, name: str, tensor: Tensor) -> None:
        """Makes `name` the value that `tensor` holds."""
        if tensor.is_constant:
            self.define(name, tensor.evaluate())
        else:
            self.tensors[name], self.types[name] = tensor, TensorType(tensor.dtype, tensor.shape)

    def is_known(self, dim: Dim) -> bool:
        """Whether the inputs' sizes determine it."""
        return all(symbol.text in self._sizes for symbol in algebra.symbols(dim))

    def has_known_elements(self, name: str) -> bool:
        known = self.types[name]
        if isinstance(known, TensorType) and known.value is not None:
            return not known.is_symbolic or all(map(self.is_known, known.elements()))
        return self.is_constant(name)

    def holds_unknown_integers(self, name: str) -> bool:
        known = self.types[name]
        if not isinstance(known, TensorType) or known.dtype is None or known.shape is None:
            return True
        return known.dtype.kind in "iu" and 0 not in known.shape and not self.has_known_elements(name)

    def is_constant(self, name: str) -> bool:
        return name in self._evaluated or name in self._weights.constants

    def is_weight(self, name: str) -> bool:
        """Whether the value is a large constant that has not been evaluated."""
        return name in self._weights.constants

    def is_computed(self, name: str) -> bool:
        """Whether the value lies in a run's memory."""
        return name in self.tensors and not self.is_constant(name)

    def constant(self, name: str) -> Any:
        """A `Constant` for a tensor, and otherwise the value itself."""
        if self.is_weight(name):
            return self._weights.constants[name]
        return Constant.of(value) if isinstance(value := self._evaluated[name], np.ndarray) else value

    def constant_tensors(self, names: Iterable[str]) -> Initializers:
        """Those of `names` that are constant tensors."""
        constants = {name: self.constant(name) for name in names if self.is_constant(name)}
        return Initializers({name: each for name, each in constants.items() if isinstance(each, Constant)})

    def evaluate(self, name: str) -> Any:
        return self._weights[name] if self.is_weight(name) else self._evaluated[name]

    def settle(self, name: str) -> TensorType | None:
        """A value's type, if the inputs determine it in full. A dimension that is guarded to be 0 becomes 0."""
        if settled := self._settled(self.types[name]):
            self.types[name] = settled
        return settled

    def allocate(self, name: str) -> Tensor | None:
        """Memory for a value that comes from outside the kernels, if they can read it."""
        settled = self.settle(name)
        if not settled or settled.dtype not in self._element_types:
            return None
        self.tensors[name] = Tensor.fresh(settled.element, settled.dims)
        return self.tensors[name]

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            known = self.types[name]
            if isinstance(known, TensorType) and known.dtype is not None and known.dtype not in self._element_types:
                raise Unknown(f"an input of type {known.dtype}")
            if not (self.is_constant(name) and isinstance(known, TensorType)):
                raise Unknown(f"an input that is {known}")
            is_weight = self.is_weight(name)
            self.tensors[name] = (
                Tensor.of_constant(self.constant(name)) if is_weight else Tensor.of_array(self.evaluate(name))
            )
        return self.tensors[name]

    def take_from_types(self, outputs: Mapping[str, TensorType | None], emitter: Emitter) -> bool:
        """Defines a node's outputs if inference knows all their elements, as numbers or in terms of the input sizes."""
        known = {name: each for name, each in outputs.items() if each and each.value is not None}
        if len(known) < len(outputs) or not all(
            each.dtype in self._element_types and all(map(self.is_known, each.elements()))
            for each in known.values()
            if each.is_symbolic
        ):
            return False
        for name, each in known.items():
            if each.is_symbolic:
                self.tensors[name] = emitter.shape_tensor(each)
            else:
                self.define(name, each.value)
        return True

    def _settled(self, value_type: ValueType) -> TensorType | None:
        if not isinstance(value_type, TensorType) or value_type.dtype is None or value_type.shape is None:
            return None
        shape = []
        for dim in value_type.shape:
            if not isinstance(dim, int) and dim not in self._settled_dims:
                self._settled_dims[dim] = self._settled_dim(dim)
            if (settled := self._settled_dims.get(dim, dim)) is None:
                return None
            shape.append(settled)
        return value_type if value_type.shape == tuple(shape) else replace(value_type, shape=tuple(shape))

    def _settled_dim(self, dim: Dim) -> Dim | None:
        is_positive = dims.at_most(1, dim) if self.is_known(dim) else None
        if is_positive:
            return dim
        return 0 if is_positive is False and dims.equal(dim, 0) else None
