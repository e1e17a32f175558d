"""`sardonyx inspect`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sardonyx.cli import options
from sardonyx.cli.display import show, show_table


def inspect(
    model: options.ModelPath,
    sizes: Annotated[
        list[str] | None,
        Option(
            "--size",
            metavar="NAME=SIZE",
            help="Fix a symbolic dimension (batch=8) or an input's shape (x=1x3x64x64). Repeatable.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write the model with its inferred shapes.")
    ] = None,
) -> None:
    """Show a model's nodes with their shapes, parameters and FLOPs."""
    from sardonyx.formats.load import read_proto
    from sardonyx.formats.model_files import rewrite_model
    from sardonyx.shapes.annotation import analysis
    from sardonyx.shapes.report import describe

    shapes = options.parse_sizes(sizes)
    for declared in read_proto(model).graph.input if shapes else ():
        if isinstance(length := shapes.get(declared.name), int):  # x=8 is the shape of a vector.
            shapes[declared.name] = (length,)
    with analysis(model, shapes) as result:
        report = describe(result)
    if output:
        rewrite_model(output, result.proto, model)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show_report(report)


def _show_report(report: dict[str, Any]) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    show(f"IR version {report['ir_version']}; opsets: {opsets}\n")
    for heading in ("input", "output"):
        show_table((heading, "type"), [(each["name"], each["type"]) for each in report[f"{heading}s"]])
        show()
    rows = [
        (
            "  " * node["depth"] + (node["name"] or next((each["name"] for each in node["outputs"]), "")),
            node["operator"],
            ", ".join(each["type"] for each in node["outputs"]),
            _count(node["parameters"]),
            _count(node["flops"]),
        )
        for node in report["nodes"]
    ]
    show_table(("node", "operator", "outputs", "parameters", "FLOPs"), rows, numeric=("parameters", "FLOPs"))
    if sizes := report["data_dependent_sizes"]:
        show()
        show_table(("data-dependent size", "from"), sizes.items())
    uncounted = report["nodes_without_flops"]
    show(f"\nnodes: {len(rows):,}\nparameters: {report['parameters']:,}")
    show(f"FLOPs: {_count(report['flops']) or 0}" + (f" (without the {uncounted:,} marked ?)" if uncounted else ""))
    unsupported = ", ".join(f"{name} ({count})" for name, count in report["unsupported"].items())
    show(f"unsupported operators: {unsupported or 'none'}")


def _count(count: int | str | None) -> str:
    if isinstance(count, int):
        return f"{count:,}" if count else ""
    return count or "?"
