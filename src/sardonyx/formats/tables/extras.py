"""The optional packages that Parquet files and workbooks need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sardonyx.errors import UnsupportedError


@contextmanager
def tables_extra(feature: str) -> Iterator[None]:
    """Around the imports that `feature` needs."""
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(f"{feature} needs the extra: pip install 'sardonyx[tables]'") from error
