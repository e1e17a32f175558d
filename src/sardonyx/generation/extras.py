"""The packages of the `text` extra, which are imported only by what needs them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sardonyx.errors import UnsupportedError


@contextmanager
def text_extra(purpose: str) -> Iterator[None]:
    """Turns a failed import into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"{purpose} needs the {error.name} package: pip install 'sardonyx[text]'") from error
