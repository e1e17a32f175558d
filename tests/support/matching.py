"""Comparing results: values with values, and inferred types with values."""

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.types import type_of
from sardonyx.testing.shapes import describes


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
    assert describes(inferred, value, sizes), f"{inferred!r} with {sizes} does not describe {type_of(value)!r}"


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))
