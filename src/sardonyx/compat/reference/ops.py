"""Finding the class that runs an operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import onnx

from sardonyx.compat.reference._attributes import write_attribute
from sardonyx.compat.reference._built_in import built_in_class, core_value, is_built_in, version_for
from sardonyx.compat.reference._errors import RuntimeContextError, RuntimeImplementationError, error
from sardonyx.compat.reference.op_run import OpFunction
from sardonyx.formats.to_proto import write_type
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import type_of
from sardonyx.ops.schema import find_schema

__all__ = ["load_op"]


def load_op(
    domain: str,
    op_type: str,
    version: int | None = None,
    custom: Any = None,
    node: onnx.NodeProto | None = None,
    input_types: Sequence[onnx.TypeProto] | None = None,
    expand: bool = False,
    evaluator_cls: Callable[[onnx.FunctionProto], Any] | None = None,
) -> Any:
    """The `OpRun` class for an operator, in opset `version` or else the newest.

    Args:
        custom: an evaluator of a function, to run in the operator's place.
        node, input_types: what a function body is built from, if it depends on them.
        expand: run the function body of the operator's schema.
        evaluator_cls: makes the evaluator for that body.
    """
    if custom is not None:
        return partial(OpFunction, impl=custom)
    version = NEWEST.get(domain, 1) if version is None else version
    if is_built_in(domain, op_type) and not expand:
        return built_in_class(domain, op_type, version_for(domain, op_type, version, node))
    schema = find_schema(domain, op_type, version)
    if schema is None:
        kind = NotImplementedError if domain in NEWEST else ValueError
        raise error(kind, f"there is no operator {op_type!r} in opset {version} of domain {domain!r}")
    if evaluator_cls is None:
        from sardonyx.compat.reference.reference_evaluator import ReferenceEvaluator  # It imports this module.

        evaluator_cls = ReferenceEvaluator
    return partial(OpFunction, impl=evaluator_cls(_function_body(schema.source, version, node, input_types)))


def _function_body(
    schema: Any, version: int, node: onnx.NodeProto | None, input_types: Sequence[onnx.TypeProto] | None
) -> onnx.FunctionProto:
    data = b""
    if schema.has_function:
        data = schema.get_function_with_opset_version(version)
    elif schema.has_context_dependent_function:
        if node is None or input_types is None:
            raise error(RuntimeContextError, f"the function body of {schema.name} depends on `node` and `input_types`")
        types = [each.SerializeToString() for each in input_types]
        data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    if not data:
        raise error(RuntimeImplementationError, f"opset {version} has no function body for this use of {schema.name}")
    return onnx.FunctionProto.FromString(data)


class OpFunctionContextDependant(OpFunction):
    """An expanded operator whose body depends on its inputs' types and its attributes, which only a run has."""

    def __init__(
        self, onnx_node: onnx.NodeProto, run_params: dict[str, Any], make_evaluator: Callable[[onnx.FunctionProto], Any]
    ) -> None:
        super().__init__(onnx_node, run_params)
        self._make_evaluator = make_evaluator
        self._latest: tuple[onnx.FunctionProto, Any] | None = None

    def _function(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        node = onnx.helper.make_node(self.op_type, self.input, self.output, domain=self.domain)
        for each in self.onnx_node.attribute:
            if not each.ref_attr_name:
                node.attribute.append(each)
            elif attributes[each.name] is not None:
                node.attribute.append(write_attribute(each.name, attributes[each.name], each.type))
        types = [onnx.TypeProto() if each is None else write_type(type_of(core_value(each))) for each in inputs]
        body = _function_body(self._schema, self.run_params["opsets"][self.domain], node, types)
        del body.output[max(index for index, name in enumerate(self.output) if name) + 1 :]
        latest = self._latest
        if latest is None or latest[0] != body:
            latest = self._latest = body, self._make_evaluator(body)
        return latest[1]
