"""The primitives that operators lower to. Back ends know these, and no operator by name.

A primitive says how outputs are computed from inputs. Their shapes and types come from the operator's shape rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.graph import Graph
from sardonyx.ir.scalar import Scalar, argument
from sardonyx.ir.types import TensorType

Combine: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]


@dataclass(frozen=True)
class Map:
    """Each output element is an expression of the inputs' elements, broadcast to the outputs' one shape."""

    results: tuple[Scalar, ...]

    @staticmethod
    def of(formula: Callable[..., Scalar | tuple[Scalar, ...]], *inputs: TensorType | None) -> Map:
        """The map that `formula` describes. It gets a `Scalar` for each input, and None for an absent one."""
        results = formula(
            *(None if each is None else argument(index, each.element) for index, each in enumerate(inputs))
        )
        return Map(results if isinstance(results, tuple) else (results,))


@dataclass(frozen=True)
class Reshaping:
    """The output is the first input's elements, in the same order."""


@dataclass(frozen=True)
class AxisSlice:
    """Along an output axis, index i reads `start + i * step` of the input's `axis`."""

    axis: int
    start: Dim = 0
    step: int = 1


@dataclass(frozen=True)
class View:
    """Strided views of the first input: for each output, an `AxisSlice` per axis, or None to broadcast.

    An input axis of length 1 also broadcasts, and one that no slice names stays at index 0.
    """

    outputs: tuple[tuple[AxisSlice | None, ...], ...]


@dataclass(frozen=True)
class Reduction:
    """The first input combined over `axes`, which the output may keep with length 1 or drop."""

    combine: Combine
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Statistic:
    """A reduction of floats over `axes`, which overflows or underflows only if its result does.

    mean               sum(x) / count
    norm               sqrt(sum(x * x))
    root mean square   sqrt(sum(x * x) / count + epsilon), for an epsilon that is not negative
    """

    axes: tuple[int, ...]
    kind: Literal["mean", "norm", "root mean square"]
    epsilon: float = 0


@dataclass(frozen=True)
class Contraction:
    """A sum of products of two inputs, with a label for each axis as in einsum. Length-1 axes broadcast.

    `zero_points` are the positions of the inputs, if any, to subtract from each side first. A vector of them
    for the left operand has one for each row; otherwise they broadcast.
    """

    left: Sequence[int | str]
    right: Sequence[int | str]
    result: Sequence[int | str]
    zero_points: tuple[int | None, int | None] = (None, None)


@dataclass(frozen=True)
class Window:
    """A window that slides over the axes after the second. Padding is explicit, and may be negative."""

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape


@dataclass(frozen=True)
class Convolution:
    """Inputs are data, weights and an optional bias, laid out as for Conv, or if `transposed` ConvTranspose."""

    window: Window
    groups: int = 1
    transposed: bool = False


@dataclass(frozen=True)
class IntegerConvolution:
    """Inputs are data and weights of bytes, then an optional zero point for each, as for ConvInteger."""

    window: Window
    groups: int = 1


@dataclass(frozen=True)
class Pooling:
    """The maximum, mean or Euclidean norm of each window. A last window may overhang the padding (`ceil_mode`).

    The mean counts the padding if `counts_padding`, but never the overhang.
    """

    window: Window
    statistic: Literal["maximum", "mean", "norm"]
    counts_padding: bool = False


@dataclass(frozen=True)
class Indexed:
    """A data axis whose index comes from the indices: from entry `component` of their last axis, if given."""

    component: int | None = None


@dataclass(frozen=True)
class Lookup:
    """A gather from the first input, at the indices in the second. Negative indices count from the end.

    `data` says for each data axis which output axis it follows, or that it is indexed. `indices` gives the
    output axis for each axis of the indices, apart from a last axis of components.
    """

    data: tuple[int | Indexed, ...]
    indices: tuple[int, ...]


@dataclass(frozen=True)
class Scatter:
    """The first input, with the third written or combined into the elements that `lookup` selects."""

    lookup: Lookup
    combine: Combine | None = None


class Routine:
    """A primitive that is no loop nest, such as a sort. A back end has a kernel of its own for each.

    Subclasses are frozen dataclasses in `ir/routines/`, whose docstrings say what the inputs and outputs are.
    """

    #: What `explain` and the printed IR call it.
    name: ClassVar[str]
    #: Whether its output may be the memory of its first input, and that saves a copy.
    may_overwrite_input: ClassVar[bool] = False


@dataclass(frozen=True)
class Concatenation:
    axis: int


@dataclass(frozen=True)
class Padding:
    """The first input, starting at `before` (which may be negative) in an output that is otherwise `fill`."""

    before: Shape
    fill: float = 0


@dataclass(frozen=True)
class ScanAxis:
    """A tensor taken as one slice for each iteration of a recurrence. A negative axis counts from the last."""

    axis: int
    backwards: bool


@dataclass(frozen=True)
class Recurrence:
    """A scan. `body` maps the states and a slice of each input to the next states and a slice of each output.

    Among the node's inputs, as among its outputs, the states come first.
    """

    body: Graph
    inputs: tuple[ScanAxis, ...]
    outputs: tuple[ScanAxis, ...]


Primitive: TypeAlias = (
    Recurrence
    | Map
    | Reshaping
    | View
    | Reduction
    | Statistic
    | Contraction
    | Convolution
    | IntegerConvolution
    | Pooling
    | Lookup
    | Scatter
    | Routine
    | Concatenation
    | Padding
)
