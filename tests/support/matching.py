"""Comparing results: values with values, and inferred types with values."""

import numpy as np

from sardonyx.graph import algebra, dtypes
from sardonyx.graph.types import UNKNOWN, MapType, OptionalType, SequenceType


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """Type and shape must be equal. So must the elements, apart from floats, which must be close."""
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple)
        assert len(actual) == len(expected)
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right, rtol, atol)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        np.testing.assert_allclose([actual[key] for key in expected], list(expected.values()), rtol, atol)
    elif expected is None:
        assert actual is None
    else:
        assert isinstance(actual, np.ndarray)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if dtypes.is_float(expected.dtype) or expected.dtype.kind == "c":
            np.testing.assert_allclose(dtypes.widen(actual), dtypes.widen(expected), rtol, atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def assert_describes(inferred, value, sizes):
    """Nothing that `inferred` claims is contradicted by `value`. Fresh symbols are entered in `sizes`."""
    if isinstance(inferred, OptionalType):
        if value is not None:
            assert_describes(inferred.content, value, sizes)
    elif isinstance(inferred, SequenceType):
        assert isinstance(value, list)
        for item in value:
            assert_describes(inferred.item, item, dict(sizes))
        for item_type, item in zip(inferred.items or (), value, strict=inferred.items is not None):
            assert_describes(item_type, item, sizes)
    elif isinstance(inferred, MapType):
        assert isinstance(value, dict)
    elif inferred != UNKNOWN:
        assert inferred.dtype is None or inferred.dtype == value.dtype, f"{inferred} for {value.dtype}"
        if inferred.shape is not None:
            assert len(inferred.shape) == value.ndim, f"{inferred} for {value.shape}"
            _assert_dims(inferred.shape, value.shape, sizes)
        if inferred.is_symbolic:
            _assert_dims(inferred.elements(), value.flat, sizes)


def _assert_dims(claimed, actual, sizes):
    for dim, size in zip(claimed, actual, strict=True):
        if isinstance(dim, algebra.Expression) and isinstance(dim.atom, algebra.Symbol):
            sizes.setdefault(dim.atom.text, int(size))
        if all(symbol.text in sizes for symbol in algebra.symbols(dim)):
            assert algebra.evaluate(dim, sizes) == size, f"{claimed} with {sizes}: {dim} is not {size}"


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))
