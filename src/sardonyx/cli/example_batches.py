"""For `sardonyx run`: the rows of a table, pictures or texts, as batches of feeds."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sardonyx.cli.display import note
from sardonyx.errors import InputError
from sardonyx.formats.pictures import files_under, is_picture
from sardonyx.formats.reading import holds_examples, read_feeds, split_source
from sardonyx.formats.tables.files import TableOptions, is_table_file, open_table, reading
from sardonyx.formats.tables.results import Columns
from sardonyx.formats.tables.rows import Header, Rows
from sardonyx.ir.dtypes import STRING, Array
from sardonyx.training.batch import fixed_size
from sardonyx.training.data.columns import TextColumns, column_reader
from sardonyx.training.data.model import ModelOutline
from sardonyx.training.data.pictures import PictureEncoder

_TABLE_BATCH, _NETWORK_BATCH = 1024, 16


@dataclass(frozen=True)
class Selection:
    """The options that say what is read."""

    columns: Sequence[str]
    drop: Sequence[str]
    keep: Sequence[str]
    batch_size: int | None
    table: TableOptions


@dataclass(frozen=True)
class ExampleBatch:
    feeds: dict[str, Array]
    #: Columns that tell the examples apart, to go before their results.
    identity: Columns
    count: int
    #: The share of all examples that has been read.
    progress: float
    #: How many rows follow the examples, only to reach a fixed batch size.
    padding: int = 0


def read_batches(
    model: ModelOutline, sources: Sequence[str], texts: Sequence[str], selection: Selection
) -> Iterator[ExampleBatch]:
    """What other files among `sources` give goes with every batch."""
    graph = model.model.graph
    constants = read_feeds(graph, [source for source in sources if not holds_examples(source)])
    named = [split_source(source, graph.defined) for source in sources if holds_examples(source)]
    tables = [(name, path) for name, path in named if is_table_file(path)]
    pictures = [path for _, path in named if not is_table_file(path)]
    if tables and tables[0][1].suffix.lower() == ".txt" and isinstance(column_reader(model), TextColumns):
        texts, tables = [*texts, *(_read_text(path, selection.table.encoding) for _, path in tables)], []
    if len(tables) + bool(pictures) + bool(texts) > 1:
        raise InputError("give one table, or pictures, or --text")
    if not tables and (selection.columns or selection.drop or selection.keep):
        raise InputError("--column, --drop and --keep are for a table")
    fixed = next((fixed_size(each) for name, each in model.inputs.items() if name not in constants), None)
    selection = replace(selection, batch_size=fixed or selection.batch_size)
    if tables:
        ((name, path),) = tables
        if name is not None and name not in model.inputs:
            raise InputError(f"the model has no input named {name!r}; it has {list(model.inputs)}")
        unfed = [name] if name else [each for each in model.inputs if each not in constants]
        batches = _table_batches(model, path, unfed, selection)
    else:
        size = selection.batch_size or _NETWORK_BATCH
        batches = _picture_batches(model, pictures, size) if pictures else _text_batches(model, texts, size)
    for batch in batches:
        # A model with a fixed batch size gets a short last batch filled up with its own rows.
        feeds = {name: each[np.arange(fixed) % batch.count] if fixed else each for name, each in batch.feeds.items()}
        yield replace(batch, feeds=constants | feeds, padding=(fixed or batch.count) - batch.count)


def _table_batches(
    model: ModelOutline, path: Path, inputs: Sequence[str], selection: Selection
) -> Iterator[ExampleBatch]:
    reader = column_reader(model, selection.columns, inputs=inputs)
    size = selection.batch_size or (_NETWORK_BATCH if isinstance(reader, TextColumns) else _TABLE_BATCH)
    with open_table(path, [*reader.expected, *selection.keep, *selection.drop], selection.table) as table:
        kept = {table.header.names[index]: index for index in map(table.header.index, selection.keep)}
        for number, rows in enumerate(table.batches(size)):
            if not number:
                reader.choose(rows, set(map(table.header.index, selection.drop)))
            identity = {name: np.array(rows.texts(index, from_numbers=True), STRING) for name, index in kept.items()}
            yield ExampleBatch(reader.feeds(rows), identity, len(rows), table.progress())
        note(*table.notes(), *reader.notes)


def _picture_batches(model: ModelOutline, places: Sequence[Path], size: int) -> Iterator[ExampleBatch]:
    encoder = PictureEncoder(model)
    if not encoder.is_stored:
        note(encoder.note)
    paths = [
        each for place in places for each in (filter(is_picture, files_under(place)) if place.is_dir() else [place])
    ]
    for start in range(0, len(paths), size):
        own = paths[start : start + size]
        names = np.array([str(path).encode(errors="backslashreplace").decode() for path in own], STRING)
        yield ExampleBatch(encoder.feeds(own), {"file": names}, len(own), (start + len(own)) / len(paths))


def _read_text(path: Path, encoding: str) -> str:
    with reading(path):
        return path.read_text(encoding).strip()


def _text_batches(model: ModelOutline, texts: Sequence[str], size: int) -> Iterator[ExampleBatch]:
    reader = column_reader(model, ["text"])
    for start in range(0, len(texts), size):
        own = texts[start : start + size]
        rows = Rows(Header("--text", ("text",)), [own].__getitem__, range(start + 1, start + len(own) + 1), "number")
        reader.choose(rows, ())
        yield ExampleBatch(
            reader.feeds(rows),
            {"text": np.array([textwrap.shorten(text, 60, placeholder="...") for text in own], STRING)},
            len(own),
            (start + len(own)) / len(texts),
        )
    note(*reader.notes)
