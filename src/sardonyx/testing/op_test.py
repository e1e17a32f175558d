"""Operator tests in Paddle's style."""

from __future__ import annotations

import difflib
import unittest
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from sardonyx import backends
from sardonyx.comparison.difference import Tolerance, elements
from sardonyx.comparison.engines import EngineLike
from sardonyx.errors import InputError
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import built_ins
from sardonyx.ops.schema import find_schema
from sardonyx.testing.checks import measure_against_numpy
from sardonyx.testing.gradients import assert_gradients
from sardonyx.testing.subject import Subject, default_opset

_LEAST_TOLERANCE = {"float16": 1e-3, "bfloat16": 1e-2}


class OpTest(unittest.TestCase):
    """A test whose `setUp` describes one use of an operator.

    class TestRelu(OpTest):
        def setUp(self):
            x = np.array([-1.0, 2.0], np.float32)
            self.op_type = "relu"
            self.inputs = {"X": x}
            self.outputs = {"Y": np.maximum(x, 0)}

        def test_output(self):
            self.check_output()

        def test_grad(self):
            self.check_grad(["X"], "Y")
    """

    #: In any letter case, with or without underscores.
    op_type: str
    #: By formal name. A variadic one is a list of (name, value) pairs.
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    attrs: Mapping[str, Any] = {}
    #: Needed only if several domains have the name and the one wanted is not the default domain.
    domain: str | None = None
    opset: int | None = None
    #: Custom operators, as for `Evaluator`.
    new_ops: Sequence[type[Operator]] = ()
    #: What the checks run on.
    devices: Sequence[EngineLike] = backends.NAMES

    def check_output(
        self,
        atol: float = 1e-5,
        rtol: float = 1e-5,
        no_check_set: Collection[str] | None = None,
        equal_nan: bool = False,
    ) -> None:
        """Every device gives `outputs`, apart from those in `no_check_set`, and what the shape rule infers."""
        __tracebackhide__ = True
        use = _Use(self)
        unchecked = use.outputs.resolve(no_check_set or ())
        names = [name for name in use.outputs.values if name not in unchecked]
        for engine in use.engines:
            results, differences = use.subject.run(engine), {}
            for name in use.subject.choose(names, use.subject.output_names, "output"):
                least = _LEAST_TOLERANCE.get(elements(results[name]).dtype.name, 0)
                tolerance = Tolerance(max(rtol, least), max(atol, least), equal_nan)
                differences[f"output {name!r}"] = measure_against_numpy(
                    use.outputs.values[name], results[name], tolerance
                )
            use.subject.assert_agreement(engine.name, differences)
            use.subject.assert_inference(engine, results)

    def check_grad(
        self,
        inputs_to_check: str | Sequence[str],
        output_names: str | Sequence[str],
        no_grad_set: Collection[str] | None = None,
        numeric_grad_delta: float = 0.005,
        max_relative_error: float = 0.005,
        user_defined_grads: Sequence[Any] | None = None,
    ) -> None:
        """On every device, the whole gradient matches central differences.

        `user_defined_grads` take their place: for each input, the gradient of the mean of the outputs' means.
        """
        __tracebackhide__ = True
        use = _Use(self)
        variables = use.subject.choose(use.inputs.resolve(inputs_to_check), use.subject.input_names, "input")
        outputs = use.subject.choose(use.outputs.resolve(output_names), use.subject.output_names, "output")
        for name in set(variables).intersection(no_grad_set or ()):
            raise InputError(f"input {name!r} is to be checked, but is also in no_grad_set")
        if user_defined_grads is not None and len(user_defined_grads) != len(variables):
            raise InputError(f"{len(variables)} inputs are checked, but {len(user_defined_grads)} gradients are given")
        for engine in use.engines:
            assert_gradients(
                use.subject, engine, variables, outputs, max_relative_error, numeric_grad_delta, user_defined_grads
            )


class _Use:
    """The node that a test describes."""

    def __init__(self, test: OpTest) -> None:
        for field in ("op_type", "inputs", "outputs", "devices"):
            if getattr(test, field, None) is None or (field != "inputs" and not getattr(test, field)):
                raise InputError(f"setUp must set self.{field}")
        definition = _find(test)
        domain, op_type = definition.domain, definition.op_type
        schema = find_schema(domain, op_type, test.opset or default_opset(domain, op_type))
        # Where a schema has one variadic name for several roles, as Adam's does, the definition names the roles.
        if schema and not (definition.input_names and set(test.inputs) <= set(definition.input_names)):
            inputs, outputs = (
                {each.name: each.is_required for each in side} for side in (schema.inputs, schema.outputs)
            )
        else:
            inputs = dict.fromkeys(definition.input_names or test.inputs, False)
            outputs = dict.fromkeys(definition.output_names or test.outputs, False)
        self.inputs = _Slots(f"{op_type} has no input", inputs, test.inputs)
        self.outputs = _Slots(f"{op_type} has no output", outputs, test.outputs, taken=self.inputs.names)
        node = onnx.helper.make_node(op_type, self.inputs.names, self.outputs.names, domain=domain)
        for name, value in test.attrs.items():
            declared: Any = schema.source.attributes.get(name) if schema else None
            node.attribute.append(_attribute(name, value, declared and declared.type.value))
        self.subject = Subject(node, self.inputs.values, test.opset, test.new_ops)
        self.engines = list(map(self.subject.engine, test.devices))


class _Slots:
    """A node's inputs or outputs, from a dict by formal name. `formals` says of each whether it is required."""

    def __init__(
        self, complaint: str, formals: Mapping[str, bool], given: Mapping[str, Any], taken: Collection[str] = ()
    ) -> None:
        self._complaint = complaint
        self._aliases: dict[str, list[str]] = {}
        self.values: dict[str, Any] = {}
        slots = {formal: [formal if is_required else ""] for formal, is_required in formals.items()}
        for key, value in given.items():
            formal = key if key in formals else next((each for each in formals if _fold(each) == _fold(key)), None)
            if formal is None:
                raise InputError(f"{complaint} {key!r}; it has {', '.join(formals)}")
            pairs = value if _is_variadic(value) else [(key, value)]
            slots[formal] = self._aliases[key] = [f"{name}_out" if name in taken else name for name, _ in pairs]
            for name, (alias, each) in zip(slots[formal], pairs, strict=True):
                self.values[name] = each
                self._aliases.setdefault(alias, [name])
        self.names = [name for names in slots.values() for name in names]
        while self.names and not self.names[-1]:
            self.names.pop()

    def resolve(self, keys: str | Collection[str]) -> list[str]:
        """The node's value names for the keys that a test uses."""
        keys = [keys] if isinstance(keys, str) else keys
        for key in set(keys) - self._aliases.keys():
            raise InputError(f"{self._complaint} {key!r} in this test; it has {', '.join(self._aliases)}")
        return [name for key in keys for name in self._aliases[key]]


def _find(test: OpTest) -> type[Operator]:
    known = [*test.new_ops, *(built_ins()[key] for key in sorted(built_ins()))]
    known = [each for each in known if test.domain in (None, each.domain)]
    for definition in known:
        if _fold(definition.op_type) == _fold(test.op_type):
            return definition
    names = {_fold(each.op_type): each.op_type for each in known}
    nearest = difflib.get_close_matches(_fold(test.op_type), names, 1)
    hint = f"did you mean {names[nearest[0]]!r}?" if nearest else "list a custom one in new_ops"
    raise InputError(f"there is no operator {test.op_type!r}; {hint}")


def _fold(name: str) -> str:
    return name.replace("_", "").lower()


def _is_variadic(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(each, tuple) and isinstance(each[0], str) for each in value)
    )


def _attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    """Python does not tell 1 from 1.0, or an array from a list, as ONNX does; the schema's `kind` decides."""
    if kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS):
        value = np.asarray(value, float).tolist()
    elif isinstance(value, np.ndarray) and kind in (None, onnx.AttributeProto.TENSOR):
        value = onnx.numpy_helper.from_array(value)
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return onnx.helper.make_attribute(name, value, attr_type=kind if isinstance(value, list) and not value else None)
