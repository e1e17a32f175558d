"""Element types in the notations of ONNX, NumPy and PyTorch. PyTorch is imported only to name one of its types."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx

from sardonyx.compat.onnxruntime.metadata import NodeArg
from sardonyx.compat.onnxruntime.session import InferenceSession
from sardonyx.ir import dtypes

_CODES = {
    f"tensor({dtypes.onnx_name(dtypes.from_code(code))})": int(code) for code in onnx.helper.get_all_tensor_dtypes()
}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in _CODES:
            raise ValueError(f"{ort_type!r} is not the type of a tensor")
        return _CODES[ort_type]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _scalar_type(dtypes.from_code(TypeHelper.ort_type_to_onnx_type(ort_type)))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch, name = importlib.import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(found := getattr(torch, name, None), torch.dtype):
            raise ValueError(f"PyTorch has no element type {name}")
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        try:
            return _scalar_type(np.dtype(str(torch_type).removeprefix("torch.")))
        except TypeError as error:
            raise ValueError(f"NumPy has no element type for {torch_type}") from error

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {name: TypeHelper.ort_type_to_onnx_type(each) for name, each in _types(ort_session).items()}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {name: TypeHelper.ort_type_to_numpy_type(each) for name, each in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {name: TypeHelper.ort_type_to_torch_type(each) for name, each in _types(ort_session).items()}


def _scalar_type(dtype: dtypes.DType) -> type:
    return bool if dtype == dtypes.BOOL else dtype.type


def _types(session: InferenceSession) -> dict[str, str]:
    return {each.name: each.type for each in (*session.get_inputs(), *session.get_outputs())}


def _type_among(values: Iterable[NodeArg], name: str) -> str:
    for each in values:
        if each.name == name:
            return each.type
    raise ValueError(f"the model has no input or output named {name!r}")
