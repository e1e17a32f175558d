"""Sample uses of operators, as data. Each file in samples/ lists `SAMPLES`, and generic tests consume them."""

import importlib
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

#: The newest opset that the installed ONNX Runtime runs.
ORACLE_OPSET = 28


@dataclass(frozen=True)
class Fixed:
    """An input that the model holds as an initializer: axes, shapes, weights."""

    array: np.ndarray


@dataclass(frozen=True)
class Sample:
    op_type: str
    #: Arrays, which are fed; `Fixed` arrays; and None for an absent input.
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = ORACLE_OPSET
    outputs: int = 1
    domain: str = ""
    domain_version: int = 1
    #: The right results, worked out some other way, where ONNX Runtime cannot be the judge.
    expected: list | None = None
    #: Why finite differences cannot judge this sample, if they cannot.
    no_gradient: str = ""

    @property
    def feeds(self):
        return {f"x{index}": each for index, each in enumerate(self.inputs) if isinstance(each, np.ndarray)}

    @property
    def node(self):
        inputs = ["" if each is None else f"x{index}" for index, each in enumerate(self.inputs)]
        outputs = [f"y{index}" for index in range(self.outputs)]
        return helper.make_node(self.op_type, inputs, outputs, domain=self.domain, **self.attributes)

    def model(self, symbolic=False):
        """With `symbolic`, axis a of input xi is declared as "xi_a"; `sizes` has the values."""
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [f"{name}_{axis}" for axis in range(array.ndim)] if symbolic else array.shape,
            )
            for name, array in self.feeds.items()
        ]
        fixed = [
            numpy_helper.from_array(each.array, f"x{index}")
            for index, each in enumerate(self.inputs)
            if isinstance(each, Fixed)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.node.output]
        opsets = {self.domain: self.domain_version, "": self.opset}
        return helper.make_model(
            helper.make_graph([self.node], self.op_type, inputs, outputs, fixed),
            opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
            ir_version=11,
        )

    @property
    def sizes(self):
        return {f"{name}_{axis}": size for name, array in self.feeds.items() for axis, size in enumerate(array.shape)}


class Draw:
    """Seeded inputs. Each file of samples has its own, so that a new file changes no other's data."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def floats(self, *shape, low=-2.0, high=2.0, dtype=np.float32):
        return np.asarray(self.generator.uniform(low, high, shape)).astype(dtype)

    def integers(self, *shape, low=-9, high=10, dtype=np.int64):
        return np.asarray(self.generator.integers(low, high, shape)).astype(dtype)

    def booleans(self, *shape):
        return np.asarray(self.generator.random(shape) < 0.5)


def fixed(data, dtype=None):
    return Fixed(np.asarray(data, dtype))


@cache
def all_samples():
    """By a name such as "Conv-11-2": the third sample of Conv at opset 11."""
    found, counts = {}, Counter()
    for path in sorted((Path(__file__).parent / "samples").glob("*.py")):
        for sample in importlib.import_module(f"tests.operators.samples.{path.stem}").SAMPLES:
            stem = f"{sample.domain}{'.' * bool(sample.domain)}{sample.op_type}-{sample.opset}"
            found[f"{stem}-{counts[stem]}"] = sample
            counts[stem] += 1
    return found
