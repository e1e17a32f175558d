"""Random graphs are small. With these thresholds, they take the paths that the cpu device keeps for large tensors."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from sardonyx.backends.cpu.plan import convolutions, emitter, lookups, maps, pooling, reductions, traffic, winograd
from sardonyx.backends.cpu.schedule import blocking, loops, product_blocks, products

LOW = {
    emitter: {"_DEEP_SUM": 8},
    lookups: {"_LONG_ROW": 1, "_SPARSE": 0},
    maps: {"_SMALL": 2},
    reductions: {"_LARGE": 8, "_MOST_ROWS": 4, "_LONG_ROW": 2},
    traffic: {"_LARGE": 2},
    convolutions: {"_LEAST_DEPTH": 1},
    pooling: {"_LONG_WINDOW": 1},
    winograd: {"_TRANSFORM": 0, "_FETCH": 1, "_BAND_BYTES": 64, "_LEAST_TILES": 1, "_MOST_BANDS": 3},
    blocking: {"_LEAST_TASK": 10},
    loops: {"_FAR_ELEMENTS": 1, "_LONG_SWEEP": 2, "_ROWS_AT_ONCE": 2},
    product_blocks: {"DEEPEST": 16, "_MANY_ROWS": 8, "_FEWEST_PANELS": 1, "_STRIP_DEPTH": 1},
    products: {"_WORTH_PACKING": 2, "_WORTH_UNROLLING": 200},
}


@contextmanager
def low_thresholds():
    with ExitStack() as stack:
        stack.callback(_forget_blocks)
        for module, values in LOW.items():
            stack.enter_context(mock.patch.multiple(module, **values))
        _forget_blocks()
        yield


def _forget_blocks():
    for function in (*vars(blocking).values(), *vars(product_blocks).values()):
        if hasattr(function, "cache_clear"):
            function.cache_clear()
