"""What exporters' names say about a tensor, and about the module that a node belongs to."""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum, auto

from sardonyx.ir.graph import Node
from sardonyx.training.parameters.stored import first_output


class Naming(Enum):
    #: The usual name of a layer's parameter, such as `fc.weight`.
    PARAMETER = auto()
    #: The usual name of a buffer or of a literal, such as `rotary.cos_cached` or `/Constant_3_output_0`.
    FIXED = auto()
    #: A name that the exporter made up for the result of folding, such as `onnx::MatMul_7` or `val_12`.
    GENERATED = auto()
    OTHER = auto()


_GENERATED = re.compile(r"onnx::.*|val_\d+|\d+|const_fold_opt.*|.*_output_\d+")
#: Python numbers and tensors in `forward`, as TorchScript and tf2onnx name them.
_LITERAL = re.compile(r"(.*/)?Constant(OfShape)?(_\d+)?_output_0|.*/([xy]|Const(_\d+)?):0")
_PARAMETER_WORDS = {"weight", "bias", "kernel", "gamma", "beta", "gain"}
_FIXED_WORDS = {
    *("mean", "std", "stdev", "stddev", "var", "variance", "eps", "epsilon", "ones", "zeros"),
    *("cos", "sin", "freq", "freqs", "frequencies", "alibi", "slopes", "mask", "window"),
    *("anchor", "anchors", "grid", "stride", "strides", "priors", "mel", "fb", "fbank", "filterbank", "basis"),
}
#: Words that may follow the one that matters, as in `cos_cached` and `weight_ih_l0_reverse`.
_SUFFIX = re.compile(r"cached?|table|buffer|const|ih|hh|l\d+|reverse|\d*")


def naming(name: str) -> Naming:
    if _LITERAL.fullmatch(name):
        return Naming.FIXED
    if _GENERATED.fullmatch(name):
        return Naming.GENERATED
    words = re.split(r"[_:]", re.split(r"[./]", name.lower())[-1])
    words = [word for word in words if not _SUFFIX.fullmatch(word)] or [""]
    # The last word decides: `weight_mask` is a mask, and `mask_token` is not. A `log_std` or `w_mean` is learned.
    if words[-1] in _FIXED_WORDS and words[0] not in ("log", "w", "b"):
        return Naming.FIXED
    # A `position_bias` may be either.
    is_usual = words[-1] in _PARAMETER_WORDS and (len(words) == 1 or words[-1] != "bias")
    return Naming.PARAMETER if is_usual else Naming.OTHER


def scoped_name(node: Node) -> str:
    """The node's name with its scopes, such as `/encoder/layer.5/query/MatMul`. Fused nodes keep it in their output."""
    return node.name if "/" in node.name else first_output(node.outputs)


def module_path(node: Node) -> str:
    """The scopes of a node as a dotted path, such as `encoder.layer.5.query`; empty at the top level."""
    parts: list[str] = []
    for scope in filter(None, scoped_name(node).split("/")[:-1]):
        # TorchScript repeats the name of a Sequential in those of its children: /layer1/layer1.0/conv1.
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def called_module(node: Node, modules: Collection[str]) -> str:
    """The module that the node runs. TorchScript names the second call of `fc`, if that is among `modules`, `fc_1`."""
    path = module_path(node)
    first_call = re.sub(r"_\d+$", "", path)
    return first_call if scoped_name(node).startswith("/") and first_call in modules else path
