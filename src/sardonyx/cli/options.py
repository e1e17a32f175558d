"""The arguments that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sardonyx.errors import InputError

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX model, binary or text.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="Inputs from .npz, .npy, .pb, .safetensors, .json, an ONNX test-data folder or a table. Repeatable.",
    ),
]
Random = Annotated[bool, Option("--random", help="Generate the inputs that no file gives.")]
Sizes = Annotated[
    list[str] | None,
    Option(
        "--size",
        metavar="NAME=SIZE",
        help="For generated inputs: a symbolic dimension (batch=8) or an input's shape (x=1x3x64x64). Repeatable.",
    ),
]
Seed = Annotated[int, Option(min=0, metavar="N", help="The seed of generated inputs.")]
Device = Annotated[str, Option(metavar="NAME", help="cpu or reference.")]
Precision = Annotated[
    Literal["float32", "bfloat16", "int8"],
    Option(help="What cpu computes float32 layers in. The narrower types are faster and less accurate."),
]
Threads = Annotated[int | None, Option(metavar="N", help="How many threads cpu may use; by default, all cores.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="NAME", help="A table's column that the model reads, in order. Repeatable."),
]
Drop = Annotated[list[str] | None, Option(metavar="NAME", help="A column that the model does not read. Repeatable.")]
DecimalMark = Annotated[Literal[".", ","] | None, Option(help="A table's decimal mark, if its numbers leave it open.")]
HasHeader = Annotated[
    bool | None, Option("--header/--no-header", help="Whether a table's first row is its header, if that is unclear.")
]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]
Encoding = Annotated[str, Option(metavar="NAME", show_default=False, help="That of a text table; by default, UTF-8.")]


def gather_feeds(
    model: Path, inputs: list[str] | None, random: bool, sizes: list[str] | None, seed: int
) -> dict[str, Any]:
    """The feeds that the options above describe."""
    from sardonyx.formats.parsing import parse_file
    from sardonyx.formats.reading import read_feeds, required_inputs
    from sardonyx.shapes.outline import OutlineReader
    from sardonyx.shapes.random_inputs import random_feeds

    if sizes and not random:
        raise InputError("--size is for generated inputs: add --random")
    proto = parse_file(model, "skip").proto
    outline = OutlineReader.of(proto, model).model(proto)
    feeds = read_feeds(outline.graph, inputs or ())
    if random:
        return random_feeds(outline, parse_sizes(sizes), seed, feeds)
    if not inputs and (needed := required_inputs(outline.graph)):
        listed = ", ".join(f"{name!r} ({declared})" for name, declared in needed.items())
        raise InputError(f"the model needs {listed}: give --input FILE or --random")
    return feeds


def check_output(option: str, path: Path, models: Iterable[Path], inputs: Iterable[str] | None = None) -> None:
    """Refuse, before the work starts, a file that cannot be written or that the command reads."""
    from sardonyx.formats.atomic import check_writable
    from sardonyx.formats.external_data import resolved
    from sardonyx.formats.model_files import data_files

    check_writable(path)
    if os.path.exists(path):
        read = {each for model in models for each in (resolved(model), *data_files(model))}
        for source in inputs or ():  # Either side of NAME=FILE may hold "=" too.
            parts = source.split("=")
            read.update(resolved(Path(os.path.expanduser("=".join(parts[start:])))) for start in range(len(parts)))
        if resolved(path) in read:
            raise InputError(f"{option} would overwrite {str(path)!r}, which the command reads")


def parse_sizes(sizes: list[str] | None) -> dict[str, int | tuple[int, ...]]:
    parsed: dict[str, int | tuple[int, ...]] = {}
    for text in sizes or ():
        if not (found := re.fullmatch(r"(.+)=(\d+(?:[x,]\d+)*)", text)):
            raise InputError(f"--size takes NAME=8 or NAME=1x3x64x64, not {text!r}")
        numbers = tuple(map(int, re.split("[x,]", found[2])))
        parsed[found[1]] = numbers if len(numbers) > 1 else numbers[0]
    return parsed
