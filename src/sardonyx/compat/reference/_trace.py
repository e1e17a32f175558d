"""How values look in the trace that `verbose` prints."""

from typing import Any

import numpy as np

_SHOWN = 5


def show(value: Any, verbose: int) -> Any:
    """An array as its type and range, or from level 4 on its first elements. Lists are shown item by item."""
    if not isinstance(value, np.ndarray):
        return ", ".join(str(show(item, verbose)) for item in value) if hasattr(value, "append") else value
    head = f"{value.dtype}:{value.shape}"
    if verbose >= 4:
        first = value.flat[:_SHOWN].tolist()
        return f"{head}:{first}" if value.size <= _SHOWN else f"{head}:{','.join(map(str, first))}..."
    if not value.size:
        return f"{head} (empty)"
    ordered = value.astype(object) if value.dtype.kind in "US" else value
    return f"{head} in [{ordered.min()}, {ordered.max()}]"
