"""For `sardonyx train`: the optimizer and the schedule that its options describe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields

from sardonyx import optim
from sardonyx.errors import InputError
from sardonyx.training.trainer import Trainer


def optimizer(name: str, group_rates: Sequence[str], **settings: float | None) -> optim.Optimizer:
    """Settings that are None keep the optimizer's defaults."""
    kind = next(getattr(optim, each) for each in optim.__all__ if each.lower() == name.lower())
    given = {setting: value for setting, value in settings.items() if value is not None}
    for setting in given.keys() - {field.name for field in fields(kind)}:
        raise InputError(f"{name} takes no --{setting.replace('_', '-')}")
    rule: optim.Optimizer = kind(**given, groups=list(map(_group, group_rates)))
    return rule


def schedule(name: str | None, warmup: int | None, steps: int, *, decays_by_default: bool) -> optim.Warmup:
    """A factor on every rate."""
    if name is None and decays_by_default:
        name, warmup = "linear", steps // 10 if warmup is None else warmup
    if name in (None, "constant"):
        return optim.Warmup(1, warmup=warmup or 0)
    return (optim.LinearDecay if name == "linear" else optim.CosineDecay)(1, steps, warmup=warmup or 0)


def describe(trainer: Trainer) -> str:
    counts = Counter(trainer.learning_rates.values())
    return "learning rate " + ", ".join(f"{rate:.3g} for {count} weights" for rate, count in counts.items())


def _group(text: str) -> optim.ParameterGroup:
    pattern, _, rate = text.rpartition("=")
    try:
        return optim.ParameterGroup(pattern, lr=float(rate if pattern else ""))
    except ValueError as error:
        raise InputError(f"--group-lr takes a pattern and a rate, as in 'encoder.*=1e-5', not {text!r}") from error
