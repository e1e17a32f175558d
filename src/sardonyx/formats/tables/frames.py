"""Tables in memory: pandas', Polars' and Arrow's. None of these packages is imported unless the table is theirs."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.tables.rows import Cells, Header, Rows
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import STRING, Array, DType

_CLASSES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch"))


def is_frame(value: Any) -> bool:
    return _package_of(value) is not None


def rows_of(frame: Any) -> Rows:
    """Messages count its rows from 0, as these packages do."""
    match _package_of(frame):
        case "pandas":
            names, cells = frame.columns.tolist(), lambda index: _pandas_cells(frame.iloc[:, index])
        case "polars":
            names, cells = frame.columns, lambda index: _polars_cells(frame.to_series(index))
        case _:
            kept = data_columns(frame.schema)
            names, cells = list(kept.values()), lambda index: _arrow_cells(frame.column(list(kept)[index]))
    return Rows(Header("the table", tuple(map(str, names))), cells, range(len(frame)))


def matrix_of(frame: Any, dtype: DType) -> Array:
    """All columns, in order. Missing numbers are NaN."""
    # Taking pandas' columns one by one costs more than a small model's run.
    is_quick = dtypes.is_float(dtype) and _package_of(frame) == "pandas"
    if is_quick and (matrix := np.asarray(frame.to_numpy())).dtype.kind == "f":
        return matrix
    rows = rows_of(frame)
    columns = [
        _strings(rows, index) if dtype == STRING else rows.numbers(index, dtype)
        for index in range(len(rows.header.names))
    ]
    return np.column_stack(columns) if columns else np.empty((len(rows), 0), dtype)


def refuse_categoricals(frame: Any, columns: Iterable[int]) -> None:
    """LightGBM and XGBoost split on a categorical's codes, and ONNX does not record what those stood for."""
    types = frame.dtypes.tolist() if _package_of(frame) == "pandas" else ()
    for column in columns if types else ():
        categories = getattr(types[column], "categories", ())
        if list(categories) != list(range(len(categories))):
            raise InputError(
                f"column {frame.columns[column]!r} is categorical, and the model may have learned its codes or its "
                "values: give it the column's .cat.codes, with the categories as in training, or plain numbers"
            )


def data_columns(schema: Any) -> dict[int, str]:
    """The names of an Arrow table's columns by position, without an unnamed index that pandas stored."""
    return {index: name for index, name in enumerate(schema.names) if not name.startswith("__index_level_")}


def _strings(rows: Rows, column: int) -> Array:
    """How a missing string is spelled depends on the model's encoders, which only `TableInputs` sees."""
    if None in (texts := rows.texts(column)):
        raise rows.error(texts.index(None), column, "has no value: fill it in, or pass the table in place of the feeds")
    return np.array(texts, STRING)


def _package_of(value: Any) -> str | None:
    for package, name in _CLASSES:
        if isinstance(value, getattr(sys.modules.get(package), name, ())):
            return package
    return None


def _pandas_cells(series: Any) -> Cells:
    is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
    cells: Cells = series.to_numpy() if is_plain else series.to_numpy(object, na_value=None).tolist()
    return cells


def _polars_cells(series: Any) -> Cells:
    is_plain = series.dtype.is_float() or (series.dtype.is_integer() and not series.null_count())
    cells: Cells = series.to_numpy() if is_plain else series.to_list()
    return cells


def _arrow_cells(column: Any) -> Cells:
    types = sys.modules["pyarrow"].types
    is_plain = types.is_floating(column.type) or (types.is_integer(column.type) and not column.null_count)
    cells: Cells = column.to_numpy(zero_copy_only=False) if is_plain else column.to_pylist()
    return cells
