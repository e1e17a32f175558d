"""What all attention kernels know of their operands, and do to their scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen import transcendental
from sardonyx.backends.cpu.codegen.arguments import ArgumentBuffer, StridedTensor
from sardonyx.backends.cpu.codegen.builder import FLOAT, I32, IRValue
from sardonyx.ir.dtypes import DType
from sardonyx.ir.routines.attention import ZeroRows

#: A window this wide holds every key.
UNBOUNDED = 1 << 29


class AttentionArguments(NamedTuple):
    #: The routine's inputs and its output, each as a `StridedTensor`, or 0.
    query: Any
    key: Any
    value: Any
    bias: Any
    offsets: Any
    ends: Any
    sinks: Any
    result: Any
    heads: Any
    queries: Any
    keys: Any
    #: How many heads of the queries share one of the keys.
    group: Any
    #: The bits of two floats.
    scale: Any
    softcap: Any
    before: Any
    after: Any
    #: The pieces of work in all, and in each task. Each kernel says what a piece is.
    pieces: Any = 0
    piece_block: Any = 0
    #: The address of the scratch memory, and each thread's share of it.
    scratch: Any = 0
    scratch_bytes: Any = 0
    #: When decoding: into how many parts the keys are split, and where the results of those parts go.
    splits: Any = 0
    partials: Any = 0
    #: In the backward pass, which reads the output's gradient from `result`: its three outputs.
    query_gradient: Any = 0
    key_gradient: Any = 0
    value_gradient: Any = 0


@dataclass(frozen=True)
class AttentionConfig:
    """The compile-time parameters of all the kernels."""

    size: int
    value_size: int
    #: The type of the keys and values. Only decoding reads any but float32.
    stored: DType
    is_capped: bool
    is_windowed: bool
    #: None without a bias. Otherwise whether it varies along a vector of scores.
    bias_varies: bool | None
    bias_hides: bool
    zero_rows: ZeroRows


class AttentionOperands:
    """Generates the code that reads `AttentionArguments`."""

    def __init__(self, config: AttentionConfig, buffer: IRValue, frame: IRValue, thread: IRValue) -> None:
        self.code, self.config = buffer.code, config
        self.arguments = arguments = ArgumentBuffer(buffer, frame, AttentionArguments._fields)
        self.query, self.key, self.value, self.result = (
            StridedTensor(arguments, field, 3) for field in ("query", "key", "value", "result")
        )
        self.bias = None if config.bias_varies is None else StridedTensor(arguments, "bias", 4)
        self.scale, self._softcap = (
            arguments[field].convert("trunc", I32).convert("bitcast", FLOAT) for field in ("scale", "softcap")
        )
        self.scratch = arguments.address("scratch") + thread * arguments["scratch_bytes"]

    def offset(self, batch: IRValue) -> IRValue:
        code = self.code
        return code.maximum(code.minimum(self._element("offsets", batch, code.constant(0)), UNBOUNDED), -UNBOUNDED)

    def sink(self, head: IRValue) -> IRValue:
        return self._element("sinks", head, self.code.constant(-math.inf, FLOAT))

    def visible_keys(self, batch: IRValue, first: IRValue, last: IRValue) -> tuple[IRValue, IRValue]:
        """The range of keys that the queries from position `first` to `last` see between them."""
        code, arguments = self.code, self.arguments
        end = code.minimum(self._element("ends", batch, arguments["keys"]), arguments["keys"])
        if not self.config.is_windowed:
            return code.constant(0), end
        return code.maximum(first - arguments["before"], 0), code.minimum(last + arguments["after"] + 1, end)

    def adjusted(self, scores: IRValue, bias: IRValue | None, mask: IRValue) -> IRValue:
        """Scaled scores after the soft cap and the bias. `bias` is the address of the first lane's, if there is one."""
        code = self.code
        if self.config.is_capped:
            scores = transcendental.tanh(scores * (1 / self._softcap)) * self._softcap
        if bias is None:
            return scores
        terms = code.load(bias, scores.type, mask) if self.config.bias_varies else code.load(bias, FLOAT)
        return code.select(terms.equals(-math.inf), terms, scores + terms) if self.config.bias_hides else scores + terms

    def normalizer(self, total: IRValue) -> Callable[[IRValue], IRValue]:
        """What divides weights, or weighted sums, by the `total` of the weights."""
        share = 1 / total
        if self.config.zero_rows == "none":
            return lambda sums: sums * share
        is_zero = total.equals(0) if self.config.zero_rows == "hidden" else ~(total > 0)
        return lambda sums: self.code.select(is_zero, 0, sums * share)

    def _element(self, field: str, index: IRValue, default: IRValue) -> IRValue:
        element = self.code.variable(default)
        with self.code.when(self.arguments[field].differs(0)):
            element.value = self.code.load(StridedTensor(self.arguments, field, 1).at(index), default.type)
        return element.value


def weight(score: IRValue, peak: IRValue) -> IRValue:
    """exp(score - peak), where `peak` is the largest score so far. While all are -inf, the weights are 0."""
    return transcendental.exp_of_negative(score - score.code.select(peak.equals(-math.inf), 0, peak))
