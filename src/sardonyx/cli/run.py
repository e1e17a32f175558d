"""`sardonyx run`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sardonyx.cli import options
from sardonyx.cli.display import show, show_table
from sardonyx.errors import InputError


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
        Option(metavar="FILE", help="Write the outputs to .npz, .npy, .pb, .safetensors, .json, a folder or a table."),
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Print the device's plan first. Without inputs, print it and run nothing.")
    ] = False,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Stop a run that takes longer.")] = None,
    texts: Annotated[
        list[str] | None, Option("--text", metavar="TEXT", help="A text to run a text model on. Repeatable.")
    ] = None,
    columns: options.Columns = None,
    drop: options.Drop = None,
    keep: Annotated[
        list[str] | None, Option(metavar="NAME", help="A table's column to copy to the results. Repeatable.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Rows a run; by default 1024, or 16 pictures or texts.")
    ] = None,
    decimal: options.DecimalMark = None,
    header: options.HasHeader = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = "utf-8-sig",
) -> None:
    """Run a model and summarise its outputs. For a table, pictures or text, show a result for each example."""
    from sardonyx.cli.summary import Summary, summarise
    from sardonyx.evaluator import Evaluator
    from sardonyx.formats.reading import holds_examples
    from sardonyx.formats.tables.files import TableOptions
    from sardonyx.formats.writing import write_values

    examples, outline = list(filter(holds_examples, inputs or ())), None
    if examples or texts or model.is_dir():
        from sardonyx.cli import example_batches, predictions
        from sardonyx.training.data.model import outline_of

        outline = outline_of(model)
        model = outline.file
    elif columns or drop or keep or batch_size:
        raise InputError("--column, --drop, --keep and --batch-size are for a table, pictures or --text")
    if save and save.suffix and not save.is_dir():
        # Outputs may replace a file of arrays, as a state's next value does.
        options.check_output("--save", save, [model], examples)
    evaluator = Evaluator(model, device, threads, precision=precision)
    names = outputs or evaluator.output_names
    is_explained = not explain

    def results_of(feeds: Mapping[str, Any]) -> dict[str, Any]:
        nonlocal is_explained
        if not is_explained:
            show(evaluator.explain(feeds) + "\n")
            sys.stdout.flush()  # A pipe gets the plan even if the run never ends.
            is_explained = True
        return dict(zip(names, evaluator.run(names, feeds, timeout=timeout), strict=True))

    if outline and (examples or texts):
        if random or sizes:
            raise InputError("--random and --size do not go with a table, pictures or --text")
        table = TableOptions(decimal, header, sheet, encoding)
        selection = example_batches.Selection(columns or (), drop or (), keep or (), batch_size, table)
        batches = example_batches.read_batches(outline, inputs or (), texts or (), selection)
        if predictions.go_in_a_table(outline, examples, save):
            predictions.predict(outline, batches, results_of, save, names_classes=not outputs)
            return
        results = predictions.gather(batches, results_of)
    elif explain and evaluator.input_names and not (inputs or random or outputs or save):
        show(evaluator.explain(options.gather_feeds(model, None, True, sizes, seed)))
        return
    else:
        results = results_of(options.gather_feeds(model, inputs, random, sizes, seed))
    rows = [(name, *summarise(value)) for name, value in results.items()]
    show_table(("output", *Summary._fields), rows, numeric=("min", "mean", "max"))
    if save:
        write_values(save, results)
