"""The module in which ONNX Runtime defines its Python classes."""

from sardonyx.compat.onnxruntime.binding import IOBinding
from sardonyx.compat.onnxruntime.session import InferenceSession
from sardonyx.compat.onnxruntime.values import OrtDevice, OrtValue, copy_tensors

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "copy_tensors"]
