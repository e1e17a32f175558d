"""A kernel call whose arguments may depend on sizes and addresses that are not known yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

import numpy as np

from sardonyx.backends.cpu.codegen.ir import Kernel
from sardonyx.backends.cpu.codegen.records import Address
from sardonyx.backends.cpu.codegen.runner import StepRecord, StretchRecord
from sardonyx.backends.cpu.plan.tensors import Buffer, Tensor, merged_axes
from sardonyx.ir.dims import Dim, Expression, Shape
from sardonyx.ir.graph import Node

Choice = TypeVar("Choice", bound=tuple[Any, ...])


@dataclass(frozen=True, eq=False)
class Entry:
    """The address of a kernel's code."""

    kernel: Kernel


@dataclass(frozen=True)
class SlotOf:
    buffer: Buffer


@dataclass(frozen=True)
class OffsetOf:
    """From the start of the buffer's slot to `bytes` within the buffer."""

    buffer: Buffer
    bytes: Dim


@dataclass(frozen=True)
class Chosen:
    """One field of what `chooser` returns, once the sizes among its arguments are known."""

    chooser: Callable[..., tuple[int, ...]]
    arguments: tuple[Any, ...]
    field: int


@dataclass(eq=False)
class Call:
    kernel: Kernel
    tasks: Dim | Chosen
    arguments: tuple[Any, ...]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    #: For people: what kind of step this is, over which sizes, for which nodes, and how much arithmetic it does.
    title: str
    sizes: Shape
    nodes: Sequence[Node]
    operations: Dim = 0
    #: Memory that only this call uses, with sizes in bytes.
    scratch: Mapping[Buffer, Dim | Chosen] = field(default_factory=dict)
    #: Whether a time limit or Ctrl-C may skip its tasks.
    may_stop: bool = True

    def reads(self) -> Sequence[Buffer]:
        return self.inputs

    def writes(self) -> Sequence[Buffer]:
        return self.outputs


def address(tensor: Tensor) -> Address:
    return Address(SlotOf(tensor.buffer), OffsetOf(tensor.buffer, tensor.offset * tensor.dtype.itemsize))


def scratch_memory() -> Tensor:
    """Its size is for its call to give."""
    return Tensor(Buffer(np.dtype(np.uint8), 0), (), ())


def in_bytes(tensor: Tensor, axes: Iterable[tuple[Dim, Dim]]) -> list[tuple[Dim, Dim]]:
    """Some axes of `tensor`, merged, with their strides in bytes."""
    return [(size, stride * tensor.dtype.itemsize) for size, stride in merged_axes(axes)]


def stretch_of(calls: Sequence[Call], pool: int, threads: int) -> StretchRecord:
    steps = tuple(StepRecord(Entry(call.kernel), call.tasks, call.arguments, call.may_stop) for call in calls)
    return StretchRecord(pool, threads, len(calls), steps)


def choose(chooser: Callable[..., Choice], *arguments: Any) -> Choice:
    """`chooser(*arguments)`; if some of them are symbolic, a tuple of its type whose fields wait for the sizes."""
    if not any(isinstance(argument, Expression) for argument in arguments):
        return chooser(*arguments)
    if chooser not in _RESULT_TYPES:
        _RESULT_TYPES[chooser] = get_type_hints(chooser)["return"]
    result_type = _RESULT_TYPES[chooser]
    choice: Choice = result_type._make(Chosen(chooser, arguments, index) for index in range(len(result_type._fields)))
    return choice


_RESULT_TYPES: dict[Callable[..., Any], Any] = {}
