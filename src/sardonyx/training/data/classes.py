"""The names of classes: which spellings are one class, their order, and their places in a model's output."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sardonyx.errors import InputError


class Classes(NamedTuple):
    names: list[str]
    #: For each spelling in the data, the position of its class in `names`.
    labels: dict[str, int]
    notes: list[str]


def classes_in(counts: Mapping[str, int]) -> Classes:
    """From how often each spelling occurs. A class is named by its commonest, and whole numbers sort by value."""
    groups: dict[str, list[str]] = defaultdict(list)
    are_symbols = all(len(name) <= 2 for name in counts)  # Among letters or genotypes, case tells classes apart.
    for spelling in sorted(counts, key=lambda each: (-counts[each], each)):
        groups[spelling if are_symbols else _key(spelling)].append(spelling)
    by_name = {spellings[0]: spellings for spellings in groups.values()}
    are_numbers = all(re.fullmatch(r"-?\d{1,18}", name) for name in by_name)
    names = sorted(by_name, key=lambda name: (int(name) if are_numbers else 0, name))
    labels = {spelling: label for label, name in enumerate(names) for spelling in by_name[name]}
    merged = [by_name[name] for name in names if len(by_name[name]) > 1]
    return Classes(names, labels, [f"spellings that count as one class: {merged!r:.200}"] if merged else [])


def positions_in(known: Sequence[str], own: Sequence[str]) -> list[int]:
    """Where each of the data's `own` classes is among the `known` ones: by name, or else all by index."""
    found = _find(known, own)
    if len(found) < len(own):
        if found or not set(own) <= set(_indices(len(known))):
            missing = next(name for name in own if name not in found)
            raise InputError(f"the class {missing!r} is none of the model's: {list(known)!r:.200}")
        return list(map(int, own))
    return [found[name] for name in own]


def head_classes(known: Sequence[str], width: int | None, own: Sequence[str]) -> Sequence[str] | None:
    """What the `width` scores of a model stand for once it is trained on the classes `own`. None if they do not fit.

    `known` are the names that the model has for them, if any.
    """
    if known:
        found = _find(known, own)
        return known if len(found) == len(own) or (not found and set(own) == set(_indices(len(known)))) else None
    if set(own) <= set(indices := _indices(width or 0)):
        return indices
    return own if len(own) == width else None


def _find(known: Sequence[str], own: Sequence[str]) -> dict[str, int]:
    """Names match in any spelling, unless that would confuse two on either side."""
    key = _key if all(len(set(map(_key, side))) == len(set(side)) for side in (known, own)) else str
    positions = {key(name): position for position, name in enumerate(known)}
    return {name: positions[key(name)] for name in own if key(name) in positions}


def _key(name: str) -> str:
    """What the spellings of one class share."""
    return re.sub(r"(?<=\w)\.$", "", " ".join(unicodedata.normalize("NFKC", name).casefold().split()))


def _indices(count: int) -> list[str]:
    return list(map(str, range(count)))
