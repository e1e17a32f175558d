"""A kernel call whose arguments may depend on sizes and addresses that are not known yet."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sardonyx.backends.cpu.codegen.builder import Kernel
from sardonyx.backends.cpu.codegen.runner import Command, CommandList
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor, merged_axes
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.graph import Node
from sardonyx.runtime.sizes import Integer, SymbolicInt


@dataclass(frozen=True, slots=True)
class KernelAddress:
    """An argument that becomes the address of a kernel's code when the artifact is loaded."""

    kernel: Kernel


@dataclass(frozen=True, slots=True)
class Address:
    """An argument that points `bytes` into a buffer."""

    buffer: Buffer
    bytes: Dim


@dataclass(eq=False)
class KernelCall:
    kernel: Kernel
    tasks: Integer
    #: Nested tuples of numbers, dimensions, `SymbolicInt`s, `KernelAddress`es and `Address`es.
    arguments: tuple[Any, ...]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    #: For `explain` and `profile`: the kind of step, its sizes, its nodes, and how much arithmetic it does.
    kind: str
    sizes: Shape
    nodes: Sequence[Node]
    operations: Dim = 0
    #: Memory that only this call uses, with sizes in bytes.
    scratch: Mapping[Buffer, Dim | SymbolicInt] = field(default_factory=dict)
    #: For a loop or a branch that runs its calls one after another: those, and the buffers that must last as long as it
    #: runs, besides the ones that were in use before. All others live only as long as the nested calls need them.
    nested: Sequence[KernelCall] = ()
    lasting: Sequence[Buffer] = ()

    def reads(self) -> Sequence[Buffer]:
        return self.inputs

    def writes(self) -> Sequence[Buffer]:
        return self.outputs

    def command(self, *, may_stop: bool = True) -> Command:
        """`may_stop` says whether a time limit or Ctrl-C may skip its tasks."""
        return Command(KernelAddress(self.kernel), self.tasks, self.arguments, may_stop)


def command_list(calls: Sequence[KernelCall], threads: int) -> CommandList:
    return CommandList(threads, tuple(call.command() for call in calls), len(calls))


def address(tensor: Tensor) -> Address:
    return Address(tensor.buffer, tensor.offset * tensor.dtype.itemsize)


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """The field that a `StridedTensor` reads."""
    return address(tensor), *(stride * tensor.dtype.itemsize for stride in tensor.strides)


def scratch_memory() -> Tensor:
    """A buffer of no size yet. The call that uses it gives the size, in `KernelCall.scratch`."""
    return Tensor(Buffer(np.dtype(np.uint8), 0), (), ())


def in_bytes(tensor: Tensor, axes: Iterable[tuple[Dim, Dim]]) -> list[tuple[Dim, Dim]]:
    """Some axes of `tensor`, merged, with their strides in bytes."""
    return [(size, stride * tensor.dtype.itemsize) for size, stride in merged_axes(axes)]
