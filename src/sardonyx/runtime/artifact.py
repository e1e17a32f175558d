"""What compiling gives: pure data, with no address in it, which any process on the same processor can load."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.ir.constants import Constant
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.graph import Graph, Node
from sardonyx.runtime.guards import Signature
from sardonyx.runtime.sizes import SizeProgram


@dataclass(frozen=True)
class Image:
    """The native part of an artifact: code, constants, and the table of 64-bit words that holds all arguments.

    Loading adds addresses to some words of the table, and binding to input shapes adds sizes to others.
    """

    #: Object files, each with the name of its one function.
    kernels: Sequence[tuple[str, bytes]]
    constants: Sequence[Constant]
    table: Array
    #: Each row has a word's position, and the symbol whose address is added to it. Kernels are numbered first, and then
    #: constants.
    relocations: Array
    sizes: SizeProgram
    #: Each row has a word's position, and the register of the size program that is added to it.
    patches: Array
    #: A row for each buffer in the arena, in order of first use: the register with its size in bytes, the first and
    #: the last step that use it, and the register that gets its offset.
    buffers: Array
    #: How many bytes of the arena may be laid out so that each thread reuses its own memory, and not to save space.
    slot_budget: int
    #: The register that gets the address of the table itself.
    table_register: int
    #: How many arrays a run passes besides the arena: inputs, and then outputs.
    array_count: int


class Placement(NamedTuple):
    """Where Python finds a tensor."""

    dtype: DType
    rank: int
    #: The position in the table of its offset, shape and strides. Offset and strides are in bytes.
    position: int
    #: What holds its elements: one of a run's arrays by number (0 is the arena), a constant, or for None the table.
    memory: int | Constant | None


class HostStep(NamedTuple):
    """A node that runs on NumPy, between native commands."""

    node: Node
    inputs: Mapping[str, Placement]
    outputs: Mapping[str, Placement]
    #: Whether an output may be a container, which would hold on to the inputs after their memory is reused.
    may_keep_inputs: bool
    #: The outputs that are new sequences of maps, as ZipMap's are. They share memory with nothing.
    map_outputs: Sequence[str]


class BoundedResult(NamedTuple):
    """A result whose size depends on data. Python copies the first `length` slices along `axis` out of the arena."""

    name: str
    tensor: Placement
    axis: int
    length: Placement


class StepDescription(NamedTuple):
    """For `explain` and `profile`."""

    kind: str
    sizes: Shape
    nodes: Sequence[Node]
    operations: Dim
    bytes: Dim
    #: For a command, the position in the table of its number of tasks. A command with no tasks is not shown.
    tasks: int | None
    #: For a host step, why the node is not compiled.
    reason: str | None = None


class Unpacking(NamedTuple):
    """A packed matrix that holds all of a weight, so that the weight itself can be dropped."""

    #: The keys of the two constants.
    weight: str
    packed: str
    #: Computes the weight from the packed elements.
    decode: Callable[[Array], Array]


@dataclass(frozen=True)
class Artifact:
    """One specialization of a graph."""

    signature: Signature
    image: Image
    #: Ranges of native commands, and the host steps between them.
    sequence: Sequence[range | HostStep]
    #: The positions of the inputs that kernels can read.
    readable: Sequence[int]
    #: The output arrays that each run allocates, and for each output that kernels write, its number among a run's
    #: arrays.
    allocations: Sequence[Placement]
    delivered: Mapping[str, int]
    #: The values that Python needs and that are known at compile time.
    constants: Mapping[str, Any]
    bounded: Sequence[BoundedResult]
    #: After a graph break, the nodes that wait for a size which depends on data.
    rest: Graph | None
    #: The inputs of `rest` whose elements are symbols, each with the value that they are read from.
    measured: Mapping[str, str]
    unpackings: Sequence[Unpacking]
    steps: Sequence[StepDescription]
