"""Conv(Pad(x)) becomes a Conv with more padding, if the Pad only adds zeros around the image. That saves a copy."""

from __future__ import annotations

from dataclasses import replace

from sardonyx.ir.dtypes import INT64
from sardonyx.ir.graph import Graph
from sardonyx.ops.registry import Registry
from sardonyx.transforms.patterns.matching import Edits, Match, Op, replace_matches

_PATTERN = Op("Conv", Op("Pad", "x", "pads", name="pad"))


def merge_padding_into_convolutions(graph: Graph, registry: Registry) -> Graph:
    return replace_matches(graph, registry, _PATTERN, _merged)


def _merged(match: Match) -> Edits | None:
    conv, pad, pads = match.root, match.nodes["pad"], match.constant("pads")
    is_plain = pad.attributes.get("mode", "constant") == "constant" and not any(pad.inputs[2:])
    if not is_plain or conv.attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    if pads is None or pads.dtype != INT64 or pads.ndim != 1 or pads.size % 2 or (pads < 0).any():
        return None
    by_side = pads.reshape(2, -1)
    spatial = by_side[:, 2:].ravel().tolist()
    own = conv.attributes.get("pads", (0,) * len(spatial))
    if by_side[:, :2].any() or not spatial or len(own) != len(spatial) or min(own) < 0:
        return None
    attributes = {**conv.attributes, "pads": tuple(map(sum, zip(own, spatial, strict=True)))}
    return {conv: [replace(conv, inputs=(match.values["x"], *conv.inputs[1:]), attributes=attributes)]}
