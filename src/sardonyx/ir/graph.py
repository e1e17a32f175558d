"""Graphs in memory. Values are known by name, as in ONNX; a pass makes a new graph and leaves the old one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import ValueType


@dataclass(frozen=True)
class Link:
    """In a function's body, an attribute that takes its value from the caller's attribute `name`."""

    name: str


@dataclass(eq=False, slots=True)
class Node:
    """One use of an operator. An empty name is an absent optional input or output.

    Each node carries the opset `version` of its domain, so nodes from different opsets can share a graph.
    Attributes are Python values: numbers, `str`, arrays, `Graph`s, value types, `Link`s, and tuples of them.
    """

    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    version: int = 1
    name: str = ""
    overload: str = ""
    subgraphs: tuple[Graph, ...] = field(init=False, repr=False)
    #: The outer values that the subgraphs read.
    captures: tuple[str, ...] = field(init=False, repr=False)
    #: Every value that must exist before this node runs.
    reads: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.subgraphs = self.captures = ()
        if self.attributes and (subgraphs := [each for each in self.attributes.values() if isinstance(each, Graph)]):
            self.subgraphs = tuple(subgraphs)
            self.captures = tuple(dict.fromkeys(name for graph in subgraphs for name in graph.captures))
        self.reads = (*filter(None, self.inputs), *self.captures)

    def __str__(self) -> str:
        if self.name:
            return f"{self.op_type} node {self.name!r}"
        return f"{self.op_type} node with output {next(filter(None, self.outputs), '')!r}"


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. An input that has an initializer is optional."""

    nodes: Sequence[Node]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: MutableMapping[str, Array] = field(default_factory=dict)
    #: What the model declares. Only the types of inputs are binding; the rest may be stale.
    types: Mapping[str, ValueType] = field(default_factory=dict)
    name: str = ""

    @cached_property
    def defined(self) -> frozenset[str]:
        """The names that this graph itself gives a value."""
        computed = (name for node in self.nodes for name in node.outputs if name)
        return frozenset((*self.inputs, *self.initializers, *computed))

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The names that this graph takes from the scopes around it."""
        read = dict.fromkeys((*(name for node in self.nodes for name in node.reads), *self.outputs))
        return tuple(name for name in read if name and name not in self.defined)

    def walk(self) -> Iterator[Graph]:
        """This graph and all that are nested in it."""
        yield self
        for node in self.nodes:
            for subgraph in node.subgraphs:
                yield from subgraph.walk()


@dataclass(eq=False)
class Function:
    """An operator defined by a graph, whose attributes may be `Link`s."""

    name: str
    domain: str
    body: Graph
    defaults: Mapping[str, Any] = field(default_factory=dict)
    overload: str = ""


@dataclass(frozen=True)
class SourceFile:
    """A file that a model was read from: its resolved path, and `os.fstat` of the descriptor that was read."""

    path: Path
    status: os.stat_result


@dataclass(eq=False)
class Model:
    graph: Graph
    opsets: Mapping[str, int]
    functions: Sequence[Function] = ()
    #: If the model is a lone function, the values of the links that its caller leaves out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: The model's file, and then each file of its external data. Empty for a model from memory or from a pipe.
    files: tuple[SourceFile, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
