"""`sardonyx profile`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sardonyx.cli import options
from sardonyx.cli.display import show, show_table

if TYPE_CHECKING:
    from sardonyx.backends.protocol import StepReport


def profile(
    model: options.ModelPath,
    inputs: options.Inputs = None,
    random: options.Random = False,
    sizes: options.Sizes = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    runs: Annotated[int, Option(min=1, metavar="N", help="Each step's time is the median of this many runs.")] = 10,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a trace for chrome://tracing or Perfetto.")
    ] = None,
) -> None:
    """Show the time, GFLOP/s and GB/s of each step, with the nodes fused in it, and totals by operator."""
    from sardonyx.cli.trace import write_trace
    from sardonyx.comparison.layers import name_of
    from sardonyx.evaluator import Evaluator

    if trace:
        options.check_output("--trace", trace, [model], inputs)
    evaluator = Evaluator(model, device, threads, precision=precision)
    steps = evaluator.profile(options.gather_feeds(model, inputs, random, sizes, seed), runs)
    total = sum(step.seconds for step in steps)
    rows = [
        (
            str(index),
            step.description,
            *_time(step.seconds, total),
            _billions_a_second(step.operations, step.seconds),
            _billions_a_second(step.bytes, step.seconds),
            ", ".join(f"{node.op_type} {name_of(node)!r}" for node in step.nodes),
        )
        for index, step in enumerate(steps)
    ]
    numeric = ("step", "µs", "share", "GFLOP/s", "GB/s")
    show_table(("step", "kind", *numeric[1:], "nodes"), rows, numeric=numeric)
    show()
    totals = [(op_type, count, *_time(seconds, total)) for op_type, count, seconds in _by_operator(steps)]
    show_table(("operator", "nodes", "µs", "share"), totals, numeric=("nodes", "µs", "share"))
    show(f"\n{len(steps)} steps in {total * 1e3:,.3f} ms")
    if trace:
        write_trace(trace, steps)


def _by_operator(steps: Sequence[StepReport]) -> list[tuple[str, int, float]]:
    """Each operator with its number of nodes and its seconds, the slowest first.

    The nodes of a step cannot be timed apart. They share its time equally, unless a product among them takes it all.
    """
    from sardonyx.comparison.layers import is_product

    seconds, nodes = defaultdict[str, float](float), defaultdict[str, set[object]](set)
    for step in steps:
        for node in step.nodes:
            nodes[node.op_type].add(node.outputs)
        charged = [node.op_type for node in list(filter(is_product, step.nodes)) or step.nodes] or [f"({step.kind})"]
        for op_type in charged:
            seconds[op_type] += step.seconds / len(charged)
    totals = [(op_type, len(nodes[op_type]), seconds[op_type]) for op_type in {**nodes, **seconds}]
    return sorted(totals, key=lambda each: each[2], reverse=True)


def _time(seconds: float, total: float) -> tuple[str, str]:
    return f"{seconds * 1e6:,.1f}", f"{seconds / total:.1%}" if total else ""


def _billions_a_second(count: int, seconds: float) -> str:
    return f"{count / seconds / 1e9:.1f}" if count and seconds else ""
