"""`IOBinding`: inputs and outputs that stay attached to their buffers from run to run."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sardonyx.compat.onnxruntime.options import RunOptions
from sardonyx.compat.onnxruntime.values import OrtValue, check_device, value_at
from sardonyx.errors import Error
from sardonyx.ir.types import type_of

if TYPE_CHECKING:
    from sardonyx.compat.onnxruntime.session import InferenceSession


class IOBinding:
    """Inputs are read where they lie. Results are copied into the bound buffers once the run has succeeded."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._input_names = {each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, OrtValue] = {}
        #: The outputs in the order of their binding, each with its buffer, or None if the run is to allocate it.
        self._buffers: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        check_device(device_type)
        self.bind_ortvalue_input(name, value_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"the model has no input named {name!r}")
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        if buffer_ptr is None:
            self._buffers[name], self._results[name] = None, OrtValue(None)
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to a buffer needs element_type and shape")
        else:
            self.bind_ortvalue_output(name, value_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = self._results[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(each._value) for each in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has nothing to wait for."""

    def _run(self, run_options: RunOptions | None) -> None:
        """As in ONNX Runtime, every failure is a `RuntimeError`."""
        if not self._buffers:
            raise RuntimeError("no output is bound")
        try:
            results = self._session._execute(list(self._buffers), self._inputs, run_options)
        except Error as error:
            raise RuntimeError(str(error)) from error
        outputs = list(zip(self._buffers, self._buffers.values(), results, strict=True))
        for name, buffer, result in outputs:
            if buffer is not None:
                _check_fit(name, buffer, result)
        for name, buffer, result in outputs:
            if buffer is None:
                self._results[name] = OrtValue(result)
            else:
                np.copyto(buffer._value, result)


def _check_fit(name: str, buffer: OrtValue, result: Any) -> None:
    target = buffer.numpy()
    if not isinstance(result, np.ndarray) or (result.dtype, result.shape) != (target.dtype, target.shape):
        raise RuntimeError(f"output {name!r} is {type_of(result)}, but is bound to a buffer of {type_of(target)}")
    if not target.flags.writeable:
        raise RuntimeError(f"output {name!r} is bound to a read-only buffer")
