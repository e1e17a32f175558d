"""`sardonyx run` on a table, on pictures or on text: a result for each example, a batch at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from sardonyx.cli.display import show, show_table
from sardonyx.cli.example_batches import ExampleBatch
from sardonyx.formats.reading import concatenated
from sardonyx.formats.tables.files import is_table_file
from sardonyx.formats.tables.results import Columns, check_rows, columns_of, is_result_file, joined, writing_table
from sardonyx.ir.dtypes import STRING, Array
from sardonyx.ops.ml.transforms import TRANSFORMS
from sardonyx.ops.registry import Registry
from sardonyx.training.data.metadata import CLASSES, known_classes
from sardonyx.training.data.model import ModelOutline
from sardonyx.training.losses.logits import logits_of
from sardonyx.transforms.autodiff.recording import record
from sardonyx.transforms.inference import Inference

_SHOWN_ROWS, _SHOWN_COLUMNS = 20, 8
#: From a batch's feeds to its results by name.
Runner: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Any]]


def go_in_a_table(model: ModelOutline, sources: Sequence[str], save: Path | None) -> bool:
    """For pictures and text, outputs without class names are large, and a summary shows them better."""
    if save:
        return is_result_file(save)
    return bool(known_classes(model)) or any(is_table_file(Path(source)) for source in sources)


def predict(
    model: ModelOutline,
    batches: Iterator[ExampleBatch],
    run: Runner,
    save: Path | None,
    *,
    names_classes: bool,
) -> None:
    """Show the first results, and write all of them to the table `save`."""
    classifier = _Classifier(model) if names_classes and known_classes(model) else None
    shown: list[tuple[Any, ...]] = []
    headings: list[str] = []
    count = 0
    with ExitStack() as stack:
        append = stack.enter_context(writing_table(save)) if save else None
        report = stack.enter_context(_progress_bar())
        for batch in batches:
            results, size = run(batch.feeds), batch.count + batch.padding
            brief, rest = classifier.columns(results, size) if classifier else (columns_of(results, size), {})
            brief, rest = ({name: each[: batch.count] for name, each in part.items()} for part in (brief, rest))
            brief = joined(batch.identity, brief)
            if append:
                append(joined(brief, rest))
            if len(shown) < _SHOWN_ROWS:
                headings = list(brief)
                shown += zip(*(each[: _SHOWN_ROWS - len(shown)].tolist() for each in brief.values()), strict=True)
            report(batch.progress, count := count + batch.count)
    more = ["..."] * (len(headings) > _SHOWN_COLUMNS)
    show_table([*headings[:_SHOWN_COLUMNS], *more], ([*map(_spell, row[:_SHOWN_COLUMNS]), *more] for row in shown))
    if save or count > len(shown) or more:
        show(f"wrote {count:,} rows to {save}" if save else f"{count:,} rows in all; --save FILE.csv writes them whole")


def gather(batches: Iterator[ExampleBatch], run: Runner) -> dict[str, Any]:
    """The results of all batches as whole values, for a format that is no table."""
    parts, count = [], 0
    with _progress_bar() as report:
        for batch in batches:
            parts.append((run(batch.feeds), batch.count, batch.padding))
            report(batch.progress, count := count + batch.count)
    first, _, padding = parts[0]
    if len(parts) == 1 and not padding:
        return first
    for results, own, padding in parts:
        check_rows(results, own + padding)
    whole = concatenated([{name: each[:own] for name, each in results.items()} for results, own, _ in parts])
    return {name: each.tolist() if isinstance(first[name], list) else each for name, each in whole.items()}


class _Classifier:
    """Names the best class of a model whose first output has a score for each."""

    def __init__(self, model: ModelOutline) -> None:
        graph, self._classes = model.model.graph, np.array(known_classes(model), STRING)
        self._output = graph.outputs[0]
        logits = logits_of(record(graph, Inference(Registry(model.model.functions))).value(self._output))
        #: Whether each class is judged by itself, as transformers' config.json may say.
        self._is_multi_label = model.folder.config.get("problem_type") == "multi_label_classification"
        self._is_multi_label &= CLASSES not in model.metadata
        self._has_probabilities = logits.activation is not None and not logits.is_logarithm

    def columns(self, results: Mapping[str, Any], count: int) -> tuple[Columns, Columns]:
        """The best class with its probability; and that of each class, with the other outputs."""
        scores = results[self._output]
        if not isinstance(scores, np.ndarray) or scores.shape != (count, len(self._classes)) or len(self._classes) < 2:
            return columns_of(results, count), {}
        scores = scores.astype(np.float64 if scores.itemsize == 8 else np.float32)
        if not self._has_probabilities:
            with np.errstate(invalid="ignore", over="ignore"):
                scores = TRANSFORMS["LOGISTIC" if self._is_multi_label else "SOFTMAX"].compute(scores)
        best = scores.max(1)
        labels = np.where(np.isnan(best), "", self._classes[scores.argmax(1)])
        # ImageNet has two classes called "crane".
        names = self._classes if len(set(self._classes)) == len(self._classes) else range(len(self._classes))
        each_class = {f"probability_{name}": column for name, column in zip(names, scores.T, strict=True)}
        others = columns_of({name: value for name, value in results.items() if name != self._output}, count)
        return {"prediction": labels, "probability": best}, joined(each_class, others)


def _spell(cell: Any) -> str:
    return f"{cell:.6g}" if isinstance(cell, float) else "" if cell is None else str(cell)


@contextmanager
def _progress_bar() -> Iterator[Callable[[float, int], None]]:
    """A function of the share and the number of rows that are done. The bar is drawn only on a terminal."""
    columns = BarColumn(), TextColumn("{task.fields[rows]:,} rows"), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=1, rows=0)
        yield lambda share, rows: bar.update(task, completed=share, rows=rows)
