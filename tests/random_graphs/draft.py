"""A graph under construction. It tracks shapes by itself, so that it shares no mistake with the engine."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, DOUBLE, INT32, INT64, BOOL = map(np.dtype, ("float32", "float64", "int32", "int64", "bool"))
INTEGERS = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")))

SMALL_SIZES = (1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13, 16, 17)
LARGE_SIZES = (24, 31, 32, 33, 48, 63, 64, 65, 70, 96, 128, 130, 197, 257, 384)


class Misfit(Exception):
    """A step does not apply to the graph as it is. The generator takes it back and tries another."""


@dataclass(frozen=True)
class Size:
    """A symbolic dimension, as its value in each of the runs."""

    values: tuple


def runs(dim):
    """The values that a dimension takes."""
    return dim.values if isinstance(dim, Size) else (dim,) * Draft.RUNS


def derive(function, *dims):
    """`function` of some dimensions, in each run."""
    if not any(isinstance(dim, Size) for dim in dims):
        return function(*dims)
    return Size(tuple(function(*sizes) for sizes in zip(*map(runs, dims), strict=True)))


def product(dims):
    return derive(lambda *sizes: math.prod(sizes), *dims)


def broadcast(*shapes):
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    merged = [set(column) - {1} for column in columns]
    require(all(len(each) <= 1 for each in merged))
    return tuple(each.pop() if each else 1 for each in merged)


def require(condition):
    if not condition:
        raise Misfit


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)


class Draft:
    RUNS = 3

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.is_large = self.chance(0.15)
        self.has_specials = self.chance(0.2)
        self.most_elements = 400_000 if self.is_large else 20_000
        self.symbols = {self._symbol(): name for name in ("N", "M")[: self.pick((0, 0, 1, 1, 2))]}
        self.nodes, self.inputs, self.constants, self.tensors = [], [], [], []
        self._count = 0

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        require(len(choices))
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def size(self):
        return self.pick(LARGE_SIZES if self.is_large and self.chance(0.5) else SMALL_SIZES)

    def dim(self):
        return self.pick(list(self.symbols)) if self.symbols and self.chance(0.35) else self.size()

    def axis(self, tensor):
        """An axis, and one of the two ways to write it."""
        axis = self.pick([*range(tensor.rank), *range(tensor.rank)[-1:]])
        return axis, axis - self.pick((0, tensor.rank))

    def operand(self, kinds="fiub", rank=None, least_rank=0):
        """Mostly the newest value that fits, so that chains form; sometimes an older one, so that it is shared."""
        fitting = [
            each
            for each in self.tensors
            if each.dtype.kind in kinds and each.rank >= least_rank and rank in (None, each.rank)
        ]
        if fitting and self.chance(0.95):
            return fitting[-1] if self.chance(0.7) else self.pick(fitting)
        dtypes = [*[FLOAT] * 24, DOUBLE, DOUBLE, INT32, INT64, BOOL, self.pick(INTEGERS)]
        rank = max(self.pick((0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5)), least_rank) if rank is None else rank
        return self.input(self.pick([each for each in dtypes if each.kind in kinds]), [self.dim() for _ in range(rank)])

    def partner(self, tensor, dtype=None):
        """A value that broadcasts with `tensor`: one of the graph's, a constant or a new input."""
        dtype = dtype or tensor.dtype
        fitting = [each for each in self.tensors if each.dtype == dtype and _broadcasts(each.shape, tensor.shape)]
        if (fitting := [each for each in fitting if each != tensor or self.chance(0.2)]) and self.chance(0.6):
            return self.pick(fitting)
        shape = tensor.shape[self.pick((0, self.between(0, tensor.rank))) :]
        shape = [1 if self.chance(0.3) else self.dim() if dim == 1 and self.chance(0.3) else dim for dim in shape]
        return self.leaf(dtype, [dim if self._can_feed(dim) else 1 for dim in shape])

    def leaf(self, dtype, shape, scale=1.0, constant=0.5):
        """A constant, with the given chance, if the shape allows one; otherwise an input."""
        if any(isinstance(dim, Size) for dim in shape) or not self.chance(constant):
            return self.input(dtype, shape, lambda sizes: self.elements(dtype, sizes, scale, self.has_specials))
        self._check_size(shape)
        return self.constant(self.elements(dtype, shape, scale))

    def input(self, dtype, shape, draw=None):
        require(all(map(self._can_feed, shape)))
        self._check_size(shape)
        tensor = Tensor(self._name("x"), dtype, tuple(shape))
        self.inputs.append((tensor, draw or (lambda sizes: self.elements(dtype, sizes, 1.0, self.has_specials))))
        if draw is None:
            self.tensors.append(tensor)
        return tensor

    def constant(self, data, dtype=None):
        array = np.asarray(data, dtype)
        self.constants.append(numpy_helper.from_array(array, self._name("c")))
        return Tensor(self.constants[-1].name, array.dtype, array.shape)

    def ints(self, data):
        return self.constant(data, INT64)

    def shape_value(self, dims, source):
        """`dims` as a tensor. Symbolic ones are read from the shape of `source`, as exporters do."""
        if not any(isinstance(dim, Size) for dim in dims):
            return self.ints(dims)
        whole = self.helper("Shape", [source], INT64, [source.rank])
        parts = []
        for dim in dims:
            require(isinstance(dim, int) or dim in source.shape)
            if isinstance(dim, int):
                parts.append(self.ints([dim]))
            else:
                parts.append(self.helper("Gather", [whole, self.ints([source.shape.index(dim)])], INT64, [1]))
        return self.helper("Concat", parts, INT64, [len(dims)], axis=0)

    def add(self, op_type, inputs, shape=None, dtype=None, **attributes):
        """A node whose result later steps may use. By default it has the type and shape of its first input."""
        shape = inputs[0].shape if shape is None else shape
        self.tensors.append(self.helper(op_type, inputs, dtype or inputs[0].dtype, shape, **attributes))
        return self.tensors[-1]

    def combine(self, op_type, *inputs, dtype=None, **attributes):
        """A node whose inputs broadcast."""
        return self.add(op_type, inputs, broadcast(*(each.shape for each in inputs)), dtype, **attributes)

    def helper(self, op_type, inputs, dtype, shape, **attributes):
        """A node whose result is for the current step only."""
        return self.multiple(op_type, inputs, dtype, [shape], **attributes)[0]

    def multiple(self, op_type, inputs, dtype, shapes, **attributes):
        for shape in shapes:
            self._check_size(shape)
        results = [Tensor(self._name("t"), dtype, tuple(shape)) for shape in shapes]
        names = ["" if each is None else each.name for each in inputs]
        self.nodes.append(helper.make_node(op_type, names, [each.name for each in results], **attributes))
        return results

    def attempt(self, step):
        lists = self.nodes, self.inputs, self.constants, self.tensors
        lengths = [len(each) for each in lists]
        try:
            step(self)
        except Misfit:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]

    def elements(self, dtype, shape, scale=1.0, specials=False):
        if dtype == BOOL:
            return np.asarray(self.random.random(shape) < 0.5)
        if dtype.kind in "iu":
            low, high = (
                (np.iinfo(dtype).min, np.iinfo(dtype).max) if self.chance(0.1) else (-9 * (dtype.kind == "i"), 9)
            )
            return np.asarray(self.random.integers(low, high, shape, dtype, endpoint=True))
        values = np.asarray(self.random.standard_normal(shape) * scale * self.pick((1, 1, 1, 1, 1, 0.1, 8)), dtype)
        if specials and values.size and self.chance(0.6):  # Only a few: many would soon turn every result into NaN.
            for _ in range(self.between(1, 3)):
                values.flat[self.random.integers(values.size)] = self.pick((np.nan, np.inf, -np.inf, -np.inf, 0))
        return values

    def model(self, opset):
        """Whatever no node reads is an output, and so are some values that other nodes do read."""
        read = {name for node in self.nodes for name in node.input}
        computed = {name for node in self.nodes for name in node.output}
        outputs = [
            each for each in self.tensors if each.name in computed and (each.name not in read or self.chance(0.1))
        ]
        graph = helper.make_graph(
            self.nodes,
            "random",
            [self._declare(each) for each, _ in self.inputs],
            [self._declare(each) for each in outputs],
            self.constants,
        )
        return onnx.helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)

    def feeds(self):
        """The feeds of each run: one if every size is static."""
        is_symbolic = any(isinstance(dim, Size) for tensor, _ in self.inputs for dim in tensor.shape)
        return [
            {tensor.name: draw([runs(dim)[run] for dim in tensor.shape]) for tensor, draw in self.inputs}
            for run in range(self.RUNS if is_symbolic else 1)
        ]

    def _symbol(self):
        """One of its values is 1, for which broadcasting and layouts are apt to be special."""
        return Size(tuple(map(int, self.random.permutation([1, self.size() + 1, self.size()]))))

    def _can_feed(self, dim):
        return isinstance(dim, int) or dim in self.symbols

    def _check_size(self, shape):
        require(len(shape) <= 6 and all(min(runs(dim)) >= 1 for dim in shape))
        require(max(runs(product(shape))) <= self.most_elements)

    def _declare(self, tensor):
        shape = [self.symbols.get(dim) if isinstance(dim, Size) else dim for dim in tensor.shape]
        return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)

    def _name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"


def _broadcasts(left, right):
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(left), reversed(right), strict=False))
