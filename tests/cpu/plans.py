"""Looking at what the cpu device made of a model."""

import numpy as np
import onnx

import sardonyx as sx
from sardonyx.backends.cpu.compiling import compiler_for
from sardonyx.backends.cpu.device import CpuDevice
from sardonyx.backends.cpu.options import CpuOptions
from sardonyx.ir.dims import Example
from sardonyx.runtime.guards import Signature, with_named_axes
from sardonyx.transforms.autodiff.loading import load_checked
from tests.support.matching import assert_same
from tests.support.models import parse


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def model_of(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def compiled(model, threads=None, **options):
    """An evaluator that raises rather than leave anything to NumPy, which would hide a wrong kernel."""
    return sx.Evaluator(model, threads=threads, fallback=False, options=CpuOptions(**options))


def steps(evaluator, *feeds):
    """Packing counts as a part of its GEMM."""
    return [step for step in evaluator.plan(*feeds) if step.kind != "pack"]


def kinds(evaluator, feeds):
    return [step.kind for step in steps(evaluator, feeds)]


def op_types(step):
    return [node.op_type for node in step.nodes]


def fallbacks(evaluator, feeds):
    return [step for step in evaluator.plan(feeds) if step.kind == "fallback"]


def optimized_plan(model, **shapes):
    """The loop IR of a model after all passes, for float inputs of these shapes."""
    loaded, registry = load_checked(model)
    compiler, graph = compiler_for(CpuDevice(registry)), loaded.graph
    types = with_named_axes(graph.inputs, [graph.types[name] for name in graph.inputs])
    example = Example(Signature(types).sizes_for([np.empty(shapes[name], "f") for name in graph.inputs], {}))
    plan = compiler.lower(compiler.rewrite(graph), types, {}, example, may_break=True)
    compiler.optimize(plan, example)
    return plan


def assert_as_reference(evaluator, model, feeds, rtol=1e-4, atol=1e-5):
    assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), rtol, atol)
