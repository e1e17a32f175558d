"""Which files of a folder are the model, by the names that ONNX Runtime GenAI and Optimum give them."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from sardonyx.errors import InputError

#: Optimum's names, the most useful first. Quantizers add a suffix, as in `model_q4.onnx`.
_DECODERS = ("decoder_model_merged", "decoder_with_past_model", "decoder_model", "model")
_NAME = re.compile(rf"({'|'.join(_DECODERS)}|encoder_model)(.*)\.onnx")


class Layout(NamedTuple):
    """Paths within the folder."""

    decoder: str
    #: In an export whose two decoders were not merged, the one for the first step, which takes no cache.
    first_decoder: str | None = None
    encoder: str | None = None


def find_layout(files: Collection[str], where: str, chosen: str | None = None) -> Layout:
    """The model among `files`. `chosen` is the file that the user named, if any."""
    models = sorted(name for name in files if name.endswith(".onnx"))
    if chosen is not None:
        if chosen not in files:
            raise InputError(f"{where!r} has no file {chosen!r}")
        return _around(chosen, models)
    for name in (f"{folder}{stem}.onnx" for folder in ("", "onnx/") for stem in _DECODERS):
        if name in models:
            return _around(name, models)
    layouts = {_around(name, models) for name in models if not PurePosixPath(name).name.startswith("encoder_model")}
    if len(layouts) == 1:
        return layouts.pop()
    if layouts:
        names = sorted(layout.decoder for layout in layouts)
        raise InputError(f"{where!r} holds several models; add the name of one to the path: {', '.join(names[:12])}")
    raise InputError(
        f"{where!r} holds no ONNX decoder; make one with `python -m onnxruntime_genai.models.builder` "
        "or `optimum-cli export onnx`"
    )


def _around(name: str, models: Collection[str]) -> Layout:
    """The files that belong with `name`: those in its folder that have its suffix."""
    path = PurePosixPath(name)
    match = _NAME.fullmatch(path.name)
    if match is None or match[1] in ("model", "encoder_model"):
        return Layout(name)
    merged, later, first, encoder = (
        sibling if (sibling := str(path.with_name(f"{stem}{match[2]}.onnx"))) in models else None
        for stem in (*_DECODERS[:3], "encoder_model")
    )
    if encoder is None and (plain := str(path.with_name("encoder_model.onnx"))) in models:
        encoder = plain  # Often only the decoder is quantized.
    if merged:
        return Layout(merged, None, encoder)
    return Layout(later, first, encoder) if later else Layout(name, None, encoder)
