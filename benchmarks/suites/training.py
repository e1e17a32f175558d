"""A whole step on one batch: forward, backward and update, from the same weights."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import machine, models, operations
from benchmarks.engines import OURS
from benchmarks.measuring import check, race
from benchmarks.results import Row
from benchmarks.workloads import TOLERANCE, example, tokens

EAGER = "PyTorch"


@dataclass(frozen=True)
class Task:
    model: str
    loss: str
    optimizer: str
    options: dict
    classes: int = 0
    #: Whether normalization goes by the batch. Dropout is off in both engines.
    batch_statistics: bool = False

    def batch(self):
        generator = np.random.default_rng(1)
        if not self.classes:
            return tokens(8, 64), generator.standard_normal((8, 64, 384), np.float32)
        feeds = example(self.model)
        return feeds, generator.integers(0, self.classes, len(feeds["x"]))


TASKS = {
    "minilm-8x64-adamw": Task("minilm", "mse", "AdamW", {"lr": 1e-5}),
    "mlp-32-adamw": Task("mlp-32", "cross_entropy", "AdamW", {"lr": 1e-3}, 10),
    "resnet18-8-sgd": Task("resnet18", "cross_entropy", "SGD", {"lr": 1e-4, "momentum": 0.9}, 1000, True),
}


def measure(key, name, settings):
    task = TASKS[key]
    steps = {OURS: sardonyx_step(task, settings.threads), EAGER: pytorch_step(task, settings.threads)}
    if settings.torch_compile:
        steps["torch.compile"] = pytorch_step(task, settings.threads, compiled=True)
    # The later losses depend on the gradients and the updates.
    losses = {engine: [step() for _ in range(3)] for engine, step in steps.items()}
    errors = {engine: check(each, losses[EAGER], TOLERANCE) for engine, each in losses.items()}
    seconds, count = race(steps, settings), 3 * operations.count(models.path_of(task.model), task.batch()[0])
    share = count / seconds[OURS] / machine.peak_flops(settings.threads)
    return [Row(name, seconds, notes={"error": f"{errors[OURS]:.0e}", "share of peak": f"{share:.0%}"})]


def sardonyx_step(task, threads):
    import sardonyx as sx

    optimizer = getattr(sx.optim, task.optimizer)(**task.options)
    path = models.path_of(task.model)
    trainer = sx.Trainer(path, task.loss, optimizer, threads=threads, update_statistics=task.batch_statistics)
    return partial(trainer.step, *task.batch())


def pytorch_step(task, threads, compiled=False):
    import torch

    from benchmarks import networks

    torch.set_num_threads(threads)
    network = networks.build(task.model).train(task.batch_statistics)
    optimizer = getattr(torch.optim, task.optimizer)(network.parameters(), fused=True, **task.options)
    judge = torch.nn.functional.cross_entropy if task.classes else torch.nn.functional.mse_loss
    feeds, target = task.batch()
    x, target = torch.from_numpy(next(iter(feeds.values()))), torch.from_numpy(target)

    def forward():
        return judge(network(x), target)

    loss_of_batch = torch.compile(forward) if compiled else forward

    def step():
        optimizer.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
