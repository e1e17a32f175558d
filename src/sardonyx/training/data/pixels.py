"""From picture files to a model's input: resizing, cropping and normalizing, as transformers' processors do."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sardonyx.errors import InputError, ModelError
from sardonyx.formats.pictures import read_picture
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import FLOAT32, Array
from sardonyx.ir.types import TensorType
from sardonyx.training.data.model import ModelOutline

if TYPE_CHECKING:
    from PIL.Image import Image

CONFIG = "preprocessor_config.json"
_IMAGENET = {
    "size": {"shortest_edge": 256},
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
}
_LARGEST_SIDE = 8192
#: A random crop keeps at least this share of the area, and stretches a side by at most this factor.
_LEAST_AREA, _MOST_STRETCH = 0.5, 4 / 3


@dataclass(frozen=True)
class PicturePreprocessing:
    kind: ClassVar[str] = "picture"
    #: The height and the width of the input, which is cut from the centre of the resized picture.
    size: Sequence[int]
    #: The length that the shorter side is resized to, or else a height and a width.
    resize: Sequence[int]
    #: Each channel becomes (pixel * scale - mean) / std. With one channel, the picture is grey.
    mean: Sequence[float]
    std: Sequence[float]
    scale: float = 1 / 255
    #: Pillow's number for the filter: 2 is bilinear, and 3 bicubic.
    resample: int = 2
    is_bgr: bool = False
    channels_last: bool = False

    def __post_init__(self) -> None:
        sides, factors = (*self.size, *self.resize), (*self.mean, *self.std, self.scale)
        has_sizes = len(self.size) == 2 and len(self.resize) in (1, 2) and self.resample in range(6)
        if not has_sizes or not all(type(side) is int and 0 < side <= _LARGEST_SIDE for side in sides):
            raise ValueError(f"cannot resize to {self.resize} with filter {self.resample}, and crop to {self.size}")
        if not (len(self.mean) == len(self.std) in (1, 3) and all(map(math.isfinite, factors)) and all(self.std)):
            raise ValueError(f"cannot normalize by the mean {self.mean} and the deviation {self.std}")

    def __str__(self) -> str:
        size, resize = ("x".join(map(str, each)) for each in (self.size, self.resize))
        mean, std = (" ".join(f"{number:.4g}" for number in each) for each in (self.mean, self.std))
        geometry = f"{'shorter side' if len(self.resize) == 1 else 'resized'} to {resize}"
        geometry += f", centre {size}" * (size != resize)
        return f"{geometry}, scaled by 1/{1 / self.scale:.4g}, mean {mean}, deviation {std}"

    def pixels(
        self, path: Path, generator: np.random.Generator | None = None, *, flip: bool = False, crop: bool = False
    ) -> Array:
        """One example. `generator` draws the `flip` from left to right, and the `crop`."""
        picture = read_picture(path)
        picture = picture.convert("L") if len(self.mean) == 1 else picture
        picture = self._random_crop(picture, generator) if generator and crop else self._centre_crop(picture)
        pixels: Array = np.atleast_3d(np.asarray(picture, np.float32))
        pixels = (pixels * np.float32(self.scale) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        pixels = pixels[:, ::-1] if generator and flip and generator.random() < 0.5 else pixels
        pixels = pixels[..., ::-1] if self.is_bgr else pixels
        return pixels if self.channels_last else pixels.transpose(2, 0, 1)

    def _centre_crop(self, picture: Image) -> Image:
        if len(self.resize) == 1:
            width, height = (side * self.resize[0] // min(picture.size) for side in picture.size)
        else:
            height, width = self.resize
        left, top = (width - self.size[1]) // 2, (height - self.size[0]) // 2
        box = left, top, left + self.size[1], top + self.size[0]
        if max(width, height) > _LARGEST_SIDE and min(left, top) >= 0:  # A thin strip, resized whole, could be huge.
            source = np.minimum(np.multiply(box, picture.width / width), picture.size * 2).tolist()
            return picture.resize((self.size[1], self.size[0]), self.resample, source)
        return picture.resize((width, height), self.resample).crop(box)

    def _random_crop(self, picture: Image, generator: np.random.Generator) -> Image:
        """A part of what the model would see without augmentation, or of the margins around that."""
        width, height = map(float, picture.size)
        if len(self.resize) == 1:
            aspect = self.size[1] / self.size[0]
            width, height = min(width, height * aspect), min(height, width / aspect)
        side, stretch = math.sqrt(generator.uniform(_LEAST_AREA, 1)), _MOST_STRETCH ** generator.uniform(-0.5, 0.5)
        width, height = min(width * side * stretch, picture.width), min(height * side / stretch, picture.height)
        left, top = generator.uniform(0, (picture.width - width, picture.height - height))
        box = left, top, min(left + width, picture.width), min(top + height, picture.height)
        return picture.resize((self.size[1], self.size[0]), self.resample, box)


def picture_input(model: ModelOutline) -> tuple[str, TensorType]:
    inputs = model.inputs
    if len(inputs) == 1:
        ((name, declared),) = inputs.items()
        if declared.shape is None or declared.rank == 4:
            return name, declared.with_dtype(declared.dtype or FLOAT32)
    listed = ", ".join(f"{name!r} ({declared})" for name, declared in inputs.items())
    raise InputError(f"a model for pictures has one input with four axes, but this one takes {listed}")


def find_picture_preprocessing(model: ModelOutline) -> tuple[PicturePreprocessing, str]:
    """From the settings beside the model, or else ImageNet's; and where it came from."""
    name, declared = picture_input(model)
    shape = [size if isinstance(size, int) else None for size in declared.shape or (None,) * 4]
    channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
    channels, size = (shape[3], shape[1:3]) if channels_last else (shape[1], shape[2:])
    if channels not in (None, 1, 3):
        raise InputError(f"input {name!r} is {declared}, but a picture has 1 or 3 channels")
    config = model.folder.read_json(CONFIG)
    try:
        found = replace(_from_config(config or _IMAGENET), channels_last=channels_last)
        if size[0] and size[1] and (fixed := (size[0], size[1])) != tuple(found.size):
            found = _fitted(found, fixed)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"cannot use the {CONFIG} in {str(model.folder.path)!r}: {error!r}") from error
    if dtypes.is_integer(declared.dtype):  # Such a model normalizes by itself.
        found = replace(found, scale=1.0, mean=(0.0,) * 3, std=(1.0,) * 3)
    if channels == 1:
        found = replace(found, mean=(float(np.mean(found.mean)),), std=(float(np.mean(found.std)),))
    return found, f"from {CONFIG}" if config else f"as for ImageNet, since the model has no {CONFIG} beside it"


def _from_config(config: Mapping[str, Any]) -> PicturePreprocessing:
    size, share = config.get("size") or 224, config.get("crop_pct")
    crop = config.get("crop_size") if config.get("do_center_crop", True) else None
    # In older files a lone number is the shorter side if a crop follows, and otherwise both sides.
    if isinstance(size, int):
        keeps_aspect = share or (crop and not _is_made_by(config, "Beit", "DeiT"))  # These two resize to a square.
        size = {"shortest_edge": size} if keeps_aspect else {"height": size, "width": size}
    resize = (size["shortest_edge"],) if size.get("shortest_edge") else (size["height"], size["width"])
    cut = (resize[0], resize[-1])
    if crop:
        cut = (crop, crop) if isinstance(crop, int) else (crop["height"], crop["width"])
    if share:  # ConvNeXt's processor, which ResNets have too, crops only small sizes.
        resize = cut if resize[0] >= 384 else (int(resize[0] / share),)
    if _is_made_by(config, "Levit") and len(resize) == 1:
        resize = (resize[0] * 256 // 224,)
    normalizes = config.get("do_normalize", "do_flip_channel_order" not in config)  # MobileViT ignores its own mean.
    given = (config.get("image_mean", 0.5), config.get("image_std", 0.5)) if normalizes else (0, 1)
    mean, std = (np.full(3, each, float) for each in given)
    # EfficientNet's processor may shift the pixels by one, and divide by the deviation a second time.
    mean, std = mean + bool(config.get("rescale_offset")), std ** (2 if config.get("include_top") else 1)
    return PicturePreprocessing(
        cut,
        resize,
        mean.tolist(),
        std.tolist(),
        scale=config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0,
        resample=config.get("resample", 2),
        is_bgr=bool(config.get("do_flip_channel_order")),
    )


def _is_made_by(config: Mapping[str, Any], *processors: str) -> bool:
    return str(config.get("image_processor_type") or config.get("feature_extractor_type")).startswith(processors)


def _fitted(found: PicturePreprocessing, size: tuple[int, int]) -> PicturePreprocessing:
    """For a model that was exported with another size. The crop keeps its share of the picture."""
    factors = [new / old for new, old in zip(size, found.size, strict=True)]
    factors = [max(factors)] if len(found.resize) == 1 else factors
    return replace(found, size=size, resize=[round(side * by) for side, by in zip(found.resize, factors, strict=True)])
