"""The suites by name. Each maps its workloads' names to functions from the settings to rows."""

from functools import partial

from benchmarks import workloads
from benchmarks.engines import JUDGE, OURS
from benchmarks.suites import (
    control_flow,
    fine_tuning,
    first_use,
    generation,
    inference,
    libraries,
    lora,
    memory,
    operators,
    optimizers,
    quantized,
    training,
    trees,
)


def _races(chosen, engines=(OURS, JUDGE, "OpenVINO")):
    return {name: partial(inference.measure, workload, engines) for name, workload in chosen.items()}


SUITES = {
    "core": ("Core models", _races(workloads.CORE)),
    "others": ("Other models", _races(workloads.OTHERS)),
    "architectures": ("Vision and speech architectures", _races(workloads.ARCHITECTURES)),
    "hard": ("Models picked for being hard", _races(workloads.HARD)),
    "quantized": ("A dynamically quantized model", {"minilm-quantized-1x128": quantized.dynamic}),
    "static": ("Statically quantized models", dict.fromkeys(quantized.STATIC, quantized.static)),
    "quantized-memory": (
        "Resident memory that a quantized model adds: weights, activations and code",
        {f"{model}-memory": partial(quantized.memory, model) for model in ("resnet50-qdq", "minilm-quantized")},
    ),
    "precision": (
        "A float32 file at a lower precision",
        {
            f"{model}-as-{dtype}": partial(quantized.precision, model, dtype)
            for dtype in ("bfloat16", "int8")
            for model in ("minilm", "resnet50")
        },
    ),
    **generation.SUITES,
    **trees.SUITES,
    **control_flow.SUITES,
    **operators.SUITES,
    **libraries.SUITES,
    "new-shapes": ("Shapes seen for the first time", {"minilm-40-shapes": first_use.new_shapes}),
    "start-up": (
        "From file to first result, imports aside",
        {
            f"{model}-{state}-cache": partial(first_use.start_up, model, state)
            for state in ("warm", "empty")
            for model in first_use.START_UP
        },
    ),
    "import": ("Importing", {"import-time": first_use.imports}),
    "training": ("One training step", {name: partial(training.measure, name) for name in training.TASKS}),
    **lora.SUITES,
    **fine_tuning.SUITES,
    "optimizers": (
        "One update of 16M parameters",
        {name: partial(optimizers.measure, name) for name in optimizers.UPDATES},
    ),
    "memory": (
        "Peak resident memory, above that after imports",
        {"minilm-inference": memory.inference, "minilm-training": memory.training}
        | {f"attention-{b}x{n}": partial(memory.attention, b, n) for n in (128, 1280) for b in (1, 10)},
    ),
    "reference": (
        "The reference device",
        _races(
            {name: workloads.CORE[name] for name in ("minilm-1x128", "resnet50")},
            ("Sardonyx reference", "onnx.reference"),
        ),
    ),
}
