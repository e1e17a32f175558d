"""A graph under construction. It tracks shapes by itself, so that it shares no mistake with the engine."""

import math
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper

OPSET, LOCAL_DOMAIN = 21, "local"
OPSETS = (helper.make_opsetid("", OPSET), helper.make_opsetid(LOCAL_DOMAIN, 1))

HALF, FLOAT, DOUBLE = map(np.dtype, ("float16", "float32", "float64"))
INT32, INT64, BOOL = map(np.dtype, ("int32", "int64", "bool"))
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


@dataclass
class Scope:
    """The main graph, a subgraph or a function's body."""

    nodes: list = field(default_factory=list)
    constants: list = field(default_factory=list)
    #: The values of its own that steps may use, its inputs among them.
    tensors: list = field(default_factory=list)

    def unread(self):
        """The values that it computes and does not read."""
        read = names_read(self.nodes)
        return [each for each in self.computed() if each.name not in read]

    def computed(self):
        names = {name for node in self.nodes for name in node.output}
        return [each for each in self.tensors if each.name in names]


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk(nodes):
    """Also the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def names_read(nodes):
    return {name for node in walk(nodes) for name in node.input if name}


class Draft:
    RUNS = 3

    def __init__(self, seed, steps, finite=False):
        """`steps` maps each step to its weight. With `finite`, no input holds NaN or an infinity."""
        self.random = np.random.default_rng(seed)
        # Each graph has its own favourites.
        self._steps = dict(zip(steps, self.random.exponential([*steps.values()]), strict=True))
        self.is_large = self.chance(0.12)
        self.has_specials = self.chance(0.2) and not finite
        self.float_type = HALF if self.chance(0.07) else FLOAT
        self._chaining = self.pick((0.8, 0.7, 0.4))
        self.symbols = {self._symbol(): name for name in ("N", "M")[: self.pick((0, 0, 1, 1, 2))]}
        self.inputs, self.functions, self.scopes = [], [], [Scope()]
        self.name_counts = Counter()

    @property
    def scope(self):
        return self.scopes[-1]

    @property
    def tensors(self):
        """The values that steps may use here, the newest last. Those of outer scopes are captured."""
        return [each for scope in self.scopes for each in scope.tensors]

    @contextmanager
    def nested(self, inputs=()):
        """A new scope, which the steps within the block add to."""
        self.scopes.append(Scope(tensors=list(inputs)))
        try:
            yield self.scope
        finally:
            self.scopes.pop()

    def grow(self, count):
        """Takes random steps until the scope has at least `count` more nodes, counting those in their bodies."""

        def total():
            return sum(1 for _ in walk(self.scope.nodes)) + sum(len(each.node) for each in self.functions)

        wanted = total() + count
        while total() < wanted:
            self.attempt(self._steps)

    def attempt(self, steps):
        """Takes one of `steps`, by their weights, or nothing if that one does not apply."""
        step = self.random.choice([*steps], p=np.divide([*steps.values()], sum(steps.values())))
        lists = [self.inputs, self.functions, *(each for scope in self.scopes for each in vars(scope).values())]
        lengths = [len(each) for each in lists]
        try:
            step(self)
        except Misfit:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]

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
            return fitting[-1] if self.chance(self._chaining) else self.pick(fitting)
        dtypes = [*[self.float_type] * 24, DOUBLE, DOUBLE, INT32, INT64, BOOL, self.pick(INTEGERS)]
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
        return self.leaf(dtype, self.feedable(shape))

    def leaf(self, dtype, shape, scale=1.0, constant=0.5):
        """A constant, with the given chance, if the shape allows one; otherwise an input."""
        if any(isinstance(dim, Size) for dim in shape) or not self.chance(constant):
            return self.input(dtype, shape, lambda sizes: self.elements(dtype, sizes, scale, self.has_specials))
        self._check_size(shape)
        return self.constant(self.elements(dtype, shape, scale))

    def input(self, dtype, shape, draw=None):
        require(self.feedable(shape) == list(shape))
        self._check_size(shape)
        tensor = Tensor(self.name("x"), dtype, tuple(shape))
        self.inputs.append((tensor, draw or (lambda sizes: self.elements(dtype, sizes, 1.0, self.has_specials))))
        if draw is None:
            self.scopes[0].tensors.append(tensor)
        return tensor

    def constant(self, data, dtype=None):
        """An initializer of this scope or of an outer one, and sometimes a Constant node."""
        array = np.asarray(data, dtype)
        stored = numpy_helper.from_array(array, self.name("c"))
        if self.chance(0.1):
            self.scope.nodes.append(constant_node(stored))
        else:
            self.pick(self.scopes).constants.append(stored)
        return Tensor(stored.name, array.dtype, array.shape)

    def variable(self, dtype, shape):
        """A name for a node's result or a body's input."""
        self._check_size(shape)
        return Tensor(self.name("t"), dtype, tuple(shape))

    def offer(self, *tensors):
        """Lets later steps use these values."""
        self.scope.tensors += tensors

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
        self.offer(result := self.helper(op_type, inputs, dtype or inputs[0].dtype, shape, **attributes))
        return result

    def combine(self, op_type, *inputs, dtype=None, **attributes):
        """A node whose inputs broadcast."""
        return self.add(op_type, inputs, broadcast(*(each.shape for each in inputs)), dtype, **attributes)

    def helper(self, op_type, inputs, dtype, shape, **attributes):
        """A node whose result is for the current step only."""
        return self.multiple(op_type, inputs, [(dtype, shape)], **attributes)[0]

    def multiple(self, op_type, inputs, types, **attributes):
        """As `helper`, with an element type and a shape for each result."""
        results = [self.variable(*each) for each in types]
        names = ["" if each is None else each.name for each in inputs]
        self.scope.nodes.append(helper.make_node(op_type, names, [each.name for each in results], **attributes))
        return results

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

    def feedable(self, shape):
        """`shape`, with 1 for each size that no input can declare."""
        return [dim if isinstance(dim, int) or dim in self.symbols else 1 for dim in shape]

    def name(self, prefix):
        self.name_counts[prefix] += 1
        return f"{prefix}{self.name_counts[prefix]}"

    def graph(self, scope, inputs, outputs):
        declared = ([*map(self._declare, each)] for each in (inputs, outputs))
        return helper.make_graph(scope.nodes, self.name("graph"), *declared, scope.constants)

    def model(self, outputs):
        graph = self.graph(self.scope, [each for each, _ in self.inputs], outputs)
        opsets = OPSETS if self.functions else OPSETS[:1]
        return helper.make_model(graph, opset_imports=opsets, functions=self.functions, ir_version=10)

    def feeds(self):
        """The feeds of each run. With static sizes there are two, since a run must not depend on the one before."""
        is_symbolic = any(isinstance(dim, Size) for tensor, _ in self.inputs for dim in tensor.shape)
        return [
            {tensor.name: draw([runs(dim)[run] for dim in tensor.shape]) for tensor, draw in self.inputs}
            for run in range(self.RUNS if is_symbolic else 2)
        ]

    def _symbol(self):
        """One of its values is 1, for which broadcasting and layouts are apt to be special."""
        return Size(tuple(map(int, self.random.permutation([1, self.size() + 1, self.size()]))))

    def _check_size(self, shape):
        require(len(shape) <= 6 and all(min(runs(dim)) >= 1 for dim in shape))
        most = (200_000 if self.is_large else 20_000) // len(self.scopes) ** 2  # A body runs several times.
        require(max(runs(product(shape))) <= most)

    def _declare(self, tensor):
        shape = [self.symbols.get(dim) if isinstance(dim, Size) else dim for dim in tensor.shape]
        return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def constant_node(stored):
    return helper.make_node("Constant", [], [stored.name], value=stored)


def _broadcasts(left, right):
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(left), reversed(right), strict=False))
