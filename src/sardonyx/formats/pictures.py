"""Picture files, as a viewer shows them."""

from __future__ import annotations

import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sardonyx.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image

#: For some of its other formats, Pillow would start an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM")
_SUFFIXES = ".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .jp2 .ppm .pgm".split()  # noqa: SIM905
#: Pictures that Pillow cannot read. They must not pass for stray files.
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl")


def has_picture_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*_SUFFIXES, *_UNREADABLE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Whether a file or a folder is the system's own. Some of those are named like pictures."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def files_under(folder: Path) -> Iterator[Path]:
    """The files that are not hidden, at any depth, in sorted order. Links to folders are not followed."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename!r}: {error.strerror}") from error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (Path(parent, name) for name in sorted(names) if not is_hidden(name))


def is_picture(path: Path) -> bool:
    """By its name, or else by its first bytes."""
    try:
        return has_picture_suffix(path) or (path.is_file() and _is_identified(path))
    except InputError:
        return False


def check_picture(path: Path) -> None:
    """Raises what `read_picture` would, but sooner: a JPEG file is decoded at an eighth of its size."""
    with _opened(path) as image:
        image.draft(None, (1, 1))
        _as_shown(image)


def read_picture(path: Path) -> Image:
    """Upright, in 8-bit RGB, and over white where it is transparent."""
    with _opened(path) as image:
        return _as_shown(image)


def _is_identified(path: Path) -> bool:
    with _opened(path):
        return True


def _as_shown(image: Image) -> Image:
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow would clip these to 255 and not scale them.
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() >= 2**16:
            raise ValueError("its 32-bit pixels have no known range; save it with 8 or 16 bits")
        image = PIL.Image.fromarray((pixels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image]:
    try:
        import PIL.Image
    except ImportError as error:
        raise UnsupportedError("pictures need the extra: pip install 'sardonyx[image]'") from error
    try:
        # Pillow warns about damaged metadata, which does not touch the pixels.
        with warnings.catch_warnings(action="ignore"), PIL.Image.open(path, formats=_FORMATS) as image:
            yield image
    except PIL.UnidentifiedImageError as error:
        raise InputError(f"cannot read {str(path)!r}: it is damaged, or none of {', '.join(_FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}") from error
