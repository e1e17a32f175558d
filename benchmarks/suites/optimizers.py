"""One optimizer node that updates a large tensor in place, against each form of PyTorch's optimizer."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.engines import OURS
from benchmarks.measuring import check, race
from benchmarks.results import Row
from benchmarks.workloads import TOLERANCE

PARAMETERS = 16 << 20
#: The weights and two moments are read and written, and the gradient is read.
BYTES_MOVED = 7 * 4 * PARAMETERS


@dataclass(frozen=True)
class Update:
    node: str
    torch_name: str
    torch_options: dict
    torch_forms: tuple[str, ...]


UPDATES = {
    # ONNX adds epsilon before the bias correction and PyTorch after it; these two agree at the first step.
    "adam": Update(
        "ai.onnx.preview.training.Adam <epsilon = 3.1623e-10> (rate, step, x, gradient, first, second)",
        "Adam",
        {"lr": 1e-3, "eps": 1e-8},
        ("fused", "foreach"),
    ),
    "adadelta": Update(
        "sardonyx.training.Adadelta (x, gradient, first, second)",
        "Adadelta",
        {"rho": 0.95, "eps": 1e-6},
        ("foreach", "plain"),
    ),
}


def measure(key, name, settings):
    from benchmarks import machine

    gradient = np.random.default_rng(0).standard_normal(PARAMETERS, np.float32)
    update = UPDATES[key]
    steps = {form: _pytorch(update, form, gradient, settings.threads) for form in update.torch_forms}
    ours = _sardonyx(update, gradient, settings.threads)
    check(ours()[:1], [steps[update.torch_forms[0]]()], TOLERANCE)
    times = race({OURS: ours, **steps}, settings)
    form, speed = min(steps, key=times.get), BYTES_MOVED / times[OURS]
    notes = {"fastest form": form, "GB/s": f"{speed / 1e9:.1f} of {machine.bandwidth(settings.threads) / 1e9:.1f}"}
    return [Row(name, {OURS: times[OURS], "PyTorch": times[form]}, notes=notes)]


def _sardonyx(update, gradient, threads):
    """Only a device updates in place, as it does for the trainer; `Evaluator` would return new arrays."""
    import onnx.parser

    from sardonyx.backends import open_device
    from sardonyx.formats.load import load
    from sardonyx.ops.registry import Registry

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "ai.onnx.preview.training" : 1, "sardonyx.training" : 1]>
        update (float rate, int64 step, float[n] gradient, float[n] x, float[n] first, float[n] second)
            => (float[n] new_x, float[n] new_first, float[n] new_second)
        {{ new_x, new_first, new_second = {update.node} }}""")
    in_place = {f"new_{name}": name for name in ("x", "first", "second")}
    executable = open_device("cpu", Registry(), threads).compile(load(model).graph, in_place)
    state = [np.zeros_like(gradient) for _ in in_place]
    return partial(executable.run, [np.array(1e-3, np.float32), np.array(1), gradient, *state])


def _pytorch(update, form, gradient, threads):
    import torch

    torch.set_num_threads(threads)
    weights = torch.zeros(PARAMETERS)
    weights.grad = torch.from_numpy(gradient)
    options = {"foreach": False} if form == "plain" else {form: True}
    optimizer = getattr(torch.optim, update.torch_name)([weights], **update.torch_options, **options)

    def step():
        optimizer.step()
        return weights.numpy()

    return step
