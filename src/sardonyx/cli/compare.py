"""`sardonyx compare`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from sardonyx.cli import options
from sardonyx.cli.display import plain, show_table
from sardonyx.errors import InputError

if TYPE_CHECKING:
    from sardonyx.comparison.layers import QuantizedLayer
    from sardonyx.comparison.report import Report

_MOST_ROWS = 12


def compare(
    model: options.ModelPath,
    other: Annotated[
        Path | None, Argument(metavar="[OTHER]", help="A second model, such as MODEL after an optimizer or quantizer.")
    ] = None,
    engines: Annotated[
        str | None,
        Option(
            metavar="FIRST,SECOND",
            help="Two of reference, cpu, onnxruntime, onnx.reference or a backend's import path. "
            "By default reference,cpu for one model, and cpu for both of two.",
        ),
    ] = None,
    inputs: options.Inputs = None,
    random: options.Random = False,
    sizes: options.Sizes = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    rtol: Annotated[float | None, Option(metavar="X", help="By default, what suits each element type.")] = None,
    atol: Annotated[float | None, Option(metavar="X", help="By default, rtol times a tensor's median size.")] = None,
    strict: Annotated[bool, Option("--strict", help="Do not excuse rounding that the model amplifies.")] = False,
    every: Annotated[bool, Option("--all", help="List every value, and every quantized layer.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the whole report as JSON.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write the report as one HTML file.")] = None,
    reduce: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write the smallest failing model with its inputs.")
    ] = None,
) -> None:
    """Find where two engines, or two models, disagree.

    Of a float model and its quantized form, rank the layers by how far each one alone moves the outputs.

    Without --input, the inputs are generated. Exits with 0 if they agree, 1 if they differ, 2 if there is no verdict.
    """
    from sardonyx.comparison import page, search
    from sardonyx.comparison.preparation import GeneratedFeeds
    from sardonyx.formats.atomic import write_file

    names = [name.strip() for name in (engines or ("cpu" if other else "reference,cpu")).split(",")]
    if reduce and reduce.exists() and (reduce.is_file() or any(reduce.iterdir())):
        raise InputError(f"--reduce needs a new or empty folder, which {str(reduce)!r} is not")
    if html:
        options.check_output("--html", html, filter(None, (model, other)), inputs)
    is_random = random or not inputs
    given = options.gather_feeds(model, inputs, False, None if is_random else sizes, seed) if inputs else {}
    report = search.compare(
        model,
        GeneratedFeeds(given, options.parse_sizes(sizes), seed) if is_random else given,
        names * 2 if other and len(names) == 1 else names,
        other=other,
        rtol=rtol,
        atol=atol,
        excuse_rounding=not strict,
        threads=threads,
    )
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        _show(report, every)
    if html:
        write_file(html, page.render(report, model.name).encode())
    if reduce and report.fault:
        report.fault.save(reduce)
        if not as_json:
            print(plain(f"The reduced model and its inputs are in {reduce}."))
    raise Exit(0 if report.agree else 1)


def _show(report: Report, every: bool) -> None:
    suspects = [] if report.layers else [row for row in report.values if row.status not in ("agrees", "rounding")]
    shown = report.values if every else suspects[:_MOST_ROWS]
    errors = ("absolute", "relative", "cosine")
    for heading, rows in (("output", report.outputs), ("value", shown)):
        if rows:
            cells = [
                (
                    row.name,
                    row.op_type,
                    row.type,
                    *(f"{getattr(row.difference, each):.2g}" for each in errors),
                    row.status,
                )
                for row in rows
            ]
            show_table((heading, "operator", "type", *errors, "status"), cells, numeric=errors)
            print()
    if report.layers:
        _show_layers(report.layers, every)
    if len(shown) < len(report.values):
        print(f"{len(report.values)} values were compared; --all lists them.")
    print("\n".join(map(plain, report.summary())))


def _show_layers(layers: Sequence[QuantizedLayer], every: bool) -> None:
    from sardonyx.comparison.layers import percent

    shown = layers if every else layers[:_MOST_ROWS]
    columns = {
        "layer": [layer.name for layer in shown],
        "operators": [layer.operators for layer in shown],
        "impact": [percent(layer.impact) for layer in shown],
        "on output": [layer.output if len(layer.impacts) > 1 else "" for layer in shown],
        "own error": [percent(layer.error) for layer in shown],
        "range error": [percent(layer.range_error) for layer in shown],
    }
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    show_table(list(filled), zip(*filled.values(), strict=True), numeric=("impact", "own error", "range error"))
    print("\nA layer's impact is how far the outputs move when only that layer is quantized.")
    if len(shown) < len(layers):
        print(f"{len(layers)} layers were ranked; --all lists them.")
