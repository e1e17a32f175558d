"""What torch.export recorded in the file's metadata about where each tensor came from.

The graph's signature says which of the traced program's placeholders are parameters. Each node quotes the FX call that
it implements, with the placeholders among its arguments, and these stay true when equal tensors are merged. A folded
tensor lists the values that it was computed from.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import onnx

from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Node
from sardonyx.training.parameters.names import module_path
from sardonyx.training.parameters.stored import Use, first_output

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_FX_NODE, _SCOPES = "pkg.torch.onnx.fx_node", "pkg.torch.onnx.name_scopes"

_ENTRY = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", re.MULTILINE)
_CALL = re.compile(r"%(\w+) .*?target=torch\.ops\.\w+\.(\w+).*?\(args = (.*), kwargs = ", re.DOTALL)
_QUOTED = re.compile(r"'(.*?)'")

#: ATen layers, whose tensor arguments are (input, weight, bias, running mean, running variance) or the first of those.
_LAYER = re.compile(r"linear|conv(olution|(_transpose)?\dd)|prelu|\w*(layer|group|batch|instance|rms)_norm\w*")
_TAKING_A_LAYERS_ARGUMENTS = re.compile(r"MatMul|Gemm|Conv|ConvTranspose|PRelu|\w+Normalization")
#: ATen functions that become one node with the same arguments.
_DIRECT = {
    **{name.lower(): name for name in ("Add", "Sub", "Mul", "Div", "Pow", "Expand", "MatMul")},
    **dict.fromkeys(("mm", "bmm"), "MatMul"),
    "cat": "Concat",
    "embedding": "Gather",
}
_FACTORY = re.compile(r"(new_)?(zeros|ones|full)(_like)?(_\d+)?|scalar_tensor\w*")
#: What marks the name of a weight that is stored transposed.
TRANSPOSED = ".T"


@dataclass(frozen=True)
class ModuleCall:
    """A node of the FX graph."""

    name: str
    function: str
    #: The names of the tensors among its arguments, with "" for None.
    arguments: tuple[str, ...]
    module: str

    def argument(self, use: Use) -> str | None:
        """The argument that the ONNX node reads here: "" if the exporter made a constant up, None if unknown."""
        op_type, index = use.node.op_type, use.position
        if _LAYER.fullmatch(self.function):
            if "group_norm" in self.function and op_type == "InstanceNormalization":
                return "" if index else None
            if op_type in ("Mul", "Add") and index == 1:
                index = 1 if op_type == "Mul" else 2
            elif not _TAKING_A_LAYERS_ARGUMENTS.fullmatch(op_type):
                return None
        elif (self.function, op_type) == ("addmm", "Gemm"):
            index = (index + 1) % 3
        elif _DIRECT.get(self.function) != op_type:
            return None
        return self.arguments[index] if index < len(self.arguments) else ""

    def was_folded_into(self, node: Node) -> bool:
        """Whether this is a batch normalization that now lives in the weights of the layer before it."""
        return "batch_norm" in self.function and node.op_type in ("Conv", "ConvTranspose", "Gemm")


@dataclass(frozen=True)
class Source:
    """Where a tensor, as one node uses it, came from."""

    #: None if the file does not say.
    is_parameter: bool | None = None
    #: PyTorch's names for the parameters that it was made from.
    parameters: tuple[str, ...] = ()
    #: Uses with the same identity read the same tensor of the network. None if the file does not say.
    identity: Hashable = None
    #: Whether it has each element of its parameter exactly once, and so is no slice or broadcast.
    is_whole: bool = False


class Provenance:
    """Knows nothing about a file without that metadata."""

    def __init__(self, proto: onnx.GraphProto) -> None:
        signature = _ENTRY.findall(_metadata(proto).get(_SIGNATURE, ""))
        #: The tensor's name in PyTorch, for each placeholder.
        self.targets: dict[str, str] = {placeholder: target for placeholder, _, target in signature}
        self._is_parameter: dict[str, bool] = {target: kind == "PARAMETER" for _, kind, target in signature}
        self._folded_from: dict[str, list[str]] = {}
        values: list[onnx.TensorProto | onnx.ValueInfoProto] = [*proto.initializer, *proto.value_info]
        for value in values:
            metadata = _metadata(value)
            if metadata.get(_KIND, "USER_INPUT") != "USER_INPUT":
                self._is_parameter.setdefault(value.name, metadata[_KIND] == "PARAMETER")
            if signature and _FOLDED_FROM in metadata:
                self._folded_from[value.name] = _QUOTED.findall(metadata[_FOLDED_FROM])
        self._calls: dict[str, ModuleCall] = {}
        self._modules: dict[str, str] = {}
        for node in proto.node:
            metadata, key = _metadata(node), first_output(node.output)
            if scopes := _QUOTED.findall(metadata.get(_SCOPES, "")):
                self._modules[key] = scopes[-2] if len(scopes) > 1 else ""
            if signature and (call := _CALL.match(metadata.get(_FX_NODE, ""))):
                arguments = tuple(re.findall(r"%(\w+)|\bNone\b", call[3]))
                self._calls[key] = ModuleCall(call[1], call[2], arguments, self._modules.get(key, ""))

    def call(self, node: Node) -> ModuleCall | None:
        return self._calls.get(first_output(node.outputs))

    def module(self, node: Node) -> str:
        """The dotted path of the module that the node belongs to, from the metadata or else from its name."""
        return self._modules.get(first_output(node.outputs), module_path(node))

    def is_parameter(self, target: str) -> bool:
        return self._is_parameter.get(target, False)

    def unused_parameters(self) -> list[str]:
        """The parameters of which no node or folded tensor has any trace."""
        seen = {self.targets.get(name) for call in self._calls.values() for name in call.arguments}
        seen.update(*self._folded_from.values())
        return [target for target in self.targets.values() if self.is_parameter(target) and target not in seen]

    def of_tensor(self, name: str) -> Source:
        """What is recorded for a stored tensor. If several were merged, it describes only one of them."""
        if (target := name.removesuffix(TRANSPOSED)) in self._is_parameter:
            return self._whole(target)
        if name in self._folded_from:
            parameters = tuple(filter(self.is_parameter, self._folded_from[name]))
            return Source(bool(parameters), parameters, name)
        return Source()

    def of_use(self, use: Use, name: str, array: Array, *, may_be_merged: bool, is_filled: bool) -> Source:
        """Where the stored tensor `name` came from, as `use` sees it."""
        recorded, call = self.of_tensor(name), self.call(use.node)
        if call is None:
            return Source() if may_be_merged and is_filled else recorded
        if call.was_folded_into(use.node):
            return Source(True, identity=(call.module, use.position), is_whole=True)
        argument = call.argument(use)
        if argument in self.targets:
            return self._whole(self.targets[argument])
        if argument == "" or _FACTORY.fullmatch(argument or ""):
            return Source(False)
        if argument is None and array.size == 1 and not recorded.is_whole:
            return Source(False)  # Such as attention's scale, which is folded from the shape of a parameter.
        mentioned = tuple(filter(self.is_parameter, map(self.targets.get, call.arguments, call.arguments)))
        is_named = name in (call.arguments if argument is None else (argument,))
        if not may_be_merged or is_named or not set(recorded.parameters).isdisjoint(mentioned):
            return recorded
        if argument is None and mentioned and recorded.is_parameter:
            return Source(True, identity=(mentioned, use.position))  # Such as a recurrent layer that copies another.
        if not is_filled or (argument is None and recorded.is_parameter is False and not mentioned):
            return recorded
        return Source(identity=argument)

    def _whole(self, target: str) -> Source:
        is_parameter = self._is_parameter[target]
        return Source(is_parameter, (target,) if is_parameter else (), target, is_whole=True)


def _metadata(proto: onnx.GraphProto | onnx.NodeProto | onnx.TensorProto | onnx.ValueInfoProto) -> dict[str, str]:
    entries: Iterable[onnx.StringStringEntryProto] = proto.metadata_props
    return {entry.key: entry.value for entry in entries if isinstance(entry.value, str)}


def name_for(parameter: str, use: Use, call: ModuleCall | None) -> str:
    """The name for a new tensor that holds `parameter`. Exporters transpose a Linear's weight for MatMul."""
    is_transposed = call is not None and (call.function, use.node.op_type) == ("linear", "MatMul")
    return parameter + TRANSPOSED * is_transposed
