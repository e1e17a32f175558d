"""Topological sorting, and finding the nodes that a result depends on."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Sequence

from sardonyx.errors import ModelError
from sardonyx.ir.graph import Node


def sort_nodes(nodes: Sequence[Node]) -> list[Node]:
    """`nodes` in topological order. An order that is already valid is kept."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers:
                raise ModelError(f"{name!r} is computed twice: by {nodes[producers[name]]} and by {node}")
            producers[name] = index
    if all(producers.get(name, -1) < index for index, node in enumerate(nodes) for name in node.reads):
        return list(nodes)

    sources = [{producers[name] for name in node.reads if name in producers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, each in enumerate(sources):
        for source in each:
            readers[source].append(index)
    ready = [index for index, each in enumerate(sources) if not each]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            sources[reader].remove(index)
            if not sources[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        raise ModelError(f"the graph has a cycle through {nodes[_on_a_cycle(sources)]}")
    return ordered


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[str], given: Collection[str] = ()) -> list[Node]:
    """The nodes that `outputs` depend on, when the values in `given` need not be computed."""
    wanted = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs) and any(name not in given for name in wanted.intersection(node.outputs)):
            kept.append(node)
            wanted.update(node.reads)
    return kept[::-1]


def _on_a_cycle(sources: Sequence[set[int]]) -> int:
    index = next(index for index, each in enumerate(sources) if each)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(sources[index])
    return index
