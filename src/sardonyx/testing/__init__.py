"""Checks for people who write operators, kernels or whole runtimes.

Wherever a device is named, another engine can be: "onnxruntime", "onnx.reference" or an `onnx.backend` backend.
The Hypothesis strategies are in `sardonyx.testing.strategies`, which alone needs the `testing` extra.
"""

from sardonyx.comparison.engines import Engine, open_engine
from sardonyx.testing.checks import assert_device_checks, assert_gradient_checks, assert_reference_checks
from sardonyx.testing.op_test import OpTest

__all__ = [
    "Engine",
    "OpTest",
    "assert_device_checks",
    "assert_gradient_checks",
    "assert_reference_checks",
    "open_engine",
]
