"""What a plan knows of each value: its type, its elements if they are constant, and where it lies in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.backends.cpu.codegen.elements import STORED
from sardonyx.backends.cpu.plan.tensors import Buffer, Tensor
from sardonyx.ir import algebra, dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.types import TensorType, Unknown, ValueType, type_of
from sardonyx.transforms.inference import TypedBuilder


class Values:
    def __init__(self, builder: TypedBuilder, sizes: Mapping[str, int]) -> None:
        """Types and constants are shared with `builder`. `sizes` has the symbols that the plan's inputs determine."""
        self.types, self.constants = builder.types.maps[0], builder.constants.maps[0]
        self.tensors: dict[str, Tensor] = {}
        self._sizes = sizes
        self._settled_dims: dict[Dim, Dim | None] = {}

    def define(self, name: str, constant: Any) -> None:
        self.constants[name], self.types[name] = constant, type_of(constant)

    def settle(self, name: str) -> TensorType | None:
        """A value's type, if this plan knows it in full. A dimension that is guarded to be 0 becomes 0."""
        if settled := self._settled(self.types[name]):
            self.types[name] = settled
        return settled

    def allocate(self, name: str) -> Tensor | None:
        """Memory for a value that comes from outside the kernels, if they can read it."""
        settled = self.settle(name)
        if not settled or settled.dtype not in STORED:
            return None
        self.tensors[name] = Tensor.fresh(settled.element, settled.dims)
        return self.tensors[name]

    def is_computed(self, name: str) -> bool:
        """Whether the value lies in a run's memory."""
        return name in self.tensors and name not in self.constants

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            value = self.constants.get(name)
            if not isinstance(value, np.ndarray) or value.dtype not in STORED:
                raise Unknown(f"an input that is {self.types[name]}")
            self.tensors[name] = Tensor.of_array(value)
        return self.tensors[name]

    def take_from_types(self, outputs: Mapping[str, TensorType | None]) -> bool:
        """Takes a node's outputs if inference knows all their elements, in terms of this plan's symbols."""
        known = {name: each for name, each in outputs.items() if each and each.value is not None}
        if len(known) < len(outputs) or not all(
            each.dtype in STORED and all(map(self._is_known, each.elements()))
            for each in known.values()
            if each.is_symbolic
        ):
            return False
        for name, each in known.items():
            if each.is_symbolic:
                layout = Tensor.fresh(each.element, each.dims)
                self.tensors[name] = layout._replace(buffer=Buffer(each.element, each.size, symbolic=each.elements()))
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
        is_positive = dims.at_most(1, dim) if self._is_known(dim) else None
        if is_positive:
            return dim
        return 0 if is_positive is False and dims.equal(dim, 0) else None

    def _is_known(self, dim: Dim) -> bool:
        return all(symbol.text in self._sizes for symbol in algebra.symbols(dim))
