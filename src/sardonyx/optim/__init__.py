"""Optimizers and learning-rate schedules for `sardonyx.Trainer`.

optimizer = sx.optim.AdamW(lr=sx.optim.CosineDecay(1e-3, steps=1000, warmup=100))
"""

from sardonyx.optim.optimizers import SGD, Adadelta, Adagrad, Adam, AdamW, Optimizer, ParameterGroup, RMSprop
from sardonyx.optim.schedules import CosineDecay, LinearDecay, StepDecay, Warmup

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "LinearDecay",
    "Optimizer",
    "ParameterGroup",
    "RMSprop",
    "StepDecay",
    "Warmup",
]
