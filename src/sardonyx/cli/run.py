"""`sardonyx run`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from sardonyx.cli import options
from sardonyx.cli.display import show, show_table


def run(
    model: options.ModelPath,
    inputs: options.Inputs = None,
    random: options.Random = False,
    sizes: options.Sizes = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = "float32",
    outputs: Annotated[
        list[str] | None,
        Option("--output", metavar="NAME", help="Compute this value instead of the model's outputs. Repeatable."),
    ] = None,
    save: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the outputs to .npz, .npy, .pb, .safetensors, .json or a folder."),
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Print the device's plan first. Without inputs, print it and run nothing.")
    ] = False,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Stop a run that takes longer.")] = None,
) -> None:
    """Run a model and summarise its outputs."""
    from sardonyx.cli.summary import Summary, summarise
    from sardonyx.evaluator import Evaluator
    from sardonyx.formats.writing import write_values

    if save and save.suffix and not save.is_dir():
        options.check_output("--save", save, [model])  # Outputs may replace the inputs, as a state's next value does.
    evaluator = Evaluator(model, device, threads, precision=precision)
    if explain and evaluator.input_names and not (inputs or random or outputs or save):
        show(evaluator.explain(options.gather_feeds(model, None, True, sizes, seed)))
        return
    feeds = options.gather_feeds(model, inputs, random, sizes, seed)
    if explain:
        show(evaluator.explain(feeds) + "\n")
        sys.stdout.flush()  # A pipe gets the plan even if the run never ends.
    names = outputs or evaluator.output_names
    results = dict(zip(names, evaluator.run(names, feeds, timeout=timeout), strict=True))
    rows = [(name, *summarise(value)) for name, value in results.items()]
    show_table(("output", *Summary._fields), rows, numeric=("min", "mean", "max"))
    if save:
        write_values(save, results)
