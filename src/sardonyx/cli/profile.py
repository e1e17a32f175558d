"""`sardonyx profile`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from sardonyx.cli import options
from sardonyx.cli.display import show, show_table


def profile(
    model: options.ModelPath,
    inputs: options.Inputs = None,
    random: options.Random = False,
    sizes: options.Sizes = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    runs: Annotated[int, Option(min=1, metavar="N", help="Each step's time is the median of this many runs.")] = 10,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a trace for chrome://tracing or Perfetto.")
    ] = None,
) -> None:
    """Show the time, GFLOP/s and GB/s of each step, with the nodes fused in it."""
    from sardonyx.cli.trace import write_trace
    from sardonyx.evaluator import Evaluator

    if trace:
        options.check_output("--trace", trace, [model], inputs)
    steps = Evaluator(model, device, threads).profile(options.gather_feeds(model, inputs, random, sizes, seed), runs)
    total = sum(step.seconds for step in steps)
    rows = [
        (
            str(index),
            step.description,
            f"{step.seconds * 1e6:,.1f}",
            f"{step.seconds / total:.1%}" if total else "",
            _billions_a_second(step.operations, step.seconds),
            _billions_a_second(step.bytes, step.seconds),
            " ".join(node.op_type for node in step.nodes),
        )
        for index, step in enumerate(steps)
    ]
    numeric = ("step", "µs", "share", "GFLOP/s", "GB/s")
    show_table(("step", "kind", *numeric[1:], "nodes"), rows, numeric=numeric)
    show(f"{len(steps)} steps in {total * 1e3:,.3f} ms")
    if trace:
        write_trace(trace, steps)


def _billions_a_second(count: int, seconds: float) -> str:
    return f"{count / seconds / 1e9:.1f}" if count and seconds else ""
