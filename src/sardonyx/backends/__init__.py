"""Devices turn a graph into something that runs."""

from __future__ import annotations

from numbers import Integral
from typing import get_args

from sardonyx.backends.protocol import Device
from sardonyx.compiler.options import Options, Precision
from sardonyx.errors import InputError
from sardonyx.host import collection_paused
from sardonyx.ops.registry import Registry

NAMES = ("reference", "cpu")


def open_device(
    name: str,
    registry: Registry,
    threads: int | None = None,
    *,
    fallback: bool = True,
    precision: Precision = "float32",
    options: Options | None = None,
) -> Device:
    """A device is imported only when it is asked for: the reference works without loading LLVM.

    `fallback`, `precision` and `options` concern a device that compiles.
    """
    if threads is not None and (not isinstance(threads, int | Integral) or threads < 1):
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    if not isinstance(fallback, bool):
        raise InputError(f"fallback must be True or False, not {fallback!r}")
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise InputError(f"precision must be 'float32', 'bfloat16' or 'int8', not {precision!r}")
    if name == "reference":
        if precision != "float32":
            raise InputError(f"precision={precision!r} needs the cpu device; the reference keeps the model's own types")
        from sardonyx.backends.reference.interpreter import ReferenceDevice

        return ReferenceDevice(registry)
    if name == "cpu":
        with collection_paused():
            from sardonyx.backends.cpu.device import CpuDevice

        return CpuDevice(registry, threads and int(threads), fallback=fallback, precision=precision, options=options)
    raise InputError(f"unknown device {name!r}; the devices are {' and '.join(map(repr, NAMES))}")
