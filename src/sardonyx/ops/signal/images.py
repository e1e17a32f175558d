"""Decoding images."""

from __future__ import annotations

import io

import numpy as np

from sardonyx.errors import UnsupportedError
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_rank
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register

#: Only the standard's formats: for some of its others, Pillow would start an outside program.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@register
class ImageDecoder(Operator):
    def validate(self) -> None:
        self.layout = self.choice("pixel_format", ("RGB", "BGR", "Grayscale"))
        self.channels = 1 if self.layout == "Grayscale" else 3

    def reference(self, stream: Array) -> Array:
        try:
            from PIL import Image
        except ImportError as error:
            raise UnsupportedError("decoding images needs the extra: pip install 'sardonyx[image]'") from error
        try:
            with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
                # Pillow would clip 16-bit grey to 255 and not scale it.
                narrow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode[0] == "I" else image
                pixels = np.atleast_3d(np.array(narrow.convert("L" if self.channels == 1 else "RGB"), np.uint8))
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
            return np.empty((0, 0, self.channels), np.uint8)  # What the standard asks for, whatever the reason.
        return pixels[..., ::-1] if self.layout == "BGR" else pixels

    def infer(self, stream: TensorType) -> TensorType:
        check_rank(stream.shape, 1, "the stream")
        return TensorType(np.dtype(np.uint8), (*self.unknown_shape(2), self.channels))
