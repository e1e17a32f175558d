"""The checks that a schema makes for a standard operator, for operators that have none."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, ClassVar

from sardonyx.errors import ModelError, UnsupportedError
from sardonyx.ops.operator import Operator

_KINDS = {"int": int, "float": float, "str": str, "tuple": tuple}


class Schemaless(Operator):
    """Its attributes are the annotated fields of the class; one without a default is required."""

    optional_inputs: ClassVar[Sequence[str]] = ()
    #: How many of the last inputs form a group that may be given any number of times.
    repeated_inputs: ClassVar[int] = 0
    #: What ONNX Runtime's operator has and this one lacks: inputs, and attributes with their one accepted value.
    unsupported_inputs: ClassVar[Sequence[str]] = ()
    fixed_attributes: ClassVar[Mapping[str, object]] = {}

    def validate(self) -> None:
        self._check_arity()
        self._check_attributes()
        super().validate()

    def refusal(self, feature: str) -> UnsupportedError:
        return UnsupportedError(f"{self.node}: {feature} is not supported")

    def all_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """A rule's inputs, with None for the optional ones that the node leaves off at the end."""
        return [*inputs, *[None] * (len(self.input_names) - len(inputs))]

    def _check_arity(self) -> None:
        node, formals = self.node, list(self.input_names)
        while self.repeated_inputs and len(formals) < len(node.inputs):
            formals += self.input_names[-self.repeated_inputs :]
        for what, given, names in (
            ("input", node.inputs, formals),
            ("output", node.outputs, self.output_names),
        ):
            if len(given) > len(names):
                raise ModelError(f"it has {len(given)} {what}s, but takes at most {len(names)}")
        for formal, name in zip_longest(formals, node.inputs):
            if name and formal in self.unsupported_inputs:
                raise self.refusal(f"the input {formal!r}")
            if not name and formal not in (*self.optional_inputs, *self.unsupported_inputs):
                raise ModelError(f"its input {formal!r} is required")

    def _check_attributes(self) -> None:
        fields = _fields(type(self).__mro__)
        for name in fields:
            if not hasattr(self, name):
                raise ModelError(f"attribute {name!r} is required")
        for name, value in self.attributes.items():
            if name in fields:
                if not isinstance(value, fields[name]):
                    raise ModelError(f"attribute {name!r} must be {fields[name].__name__}, but is {value!r:.80}")
            elif name not in self.fixed_attributes:
                raise self.refusal(f"the attribute {name!r}")
            elif value != self.fixed_attributes[name]:
                raise self.refusal(f"{name}={value!r}")


@cache
def _fields(classes: tuple[type, ...]) -> dict[str, type]:
    """The type of each attribute, from annotations such as `int` or `tuple[int, ...] | None`."""
    return {
        name: _KINDS[kind]
        for base in reversed(classes)
        for name, annotation in inspect.get_annotations(base).items()
        if (kind := annotation.split("[")[0].split(" ")[0]) in _KINDS
    }
