"""The loop IR as text. Tensors appear as buffers with an index that is linear in the loop's indices.

loop (i0 < n, i1 < 16):  # MatMul, Relu
  gemm over (k0 < 8): x[8*i0 + k0] @ c0[16*k0 + i1]
  %0: float32 = gemm
  %1: float32 = maximum %0, 0.0
  y[16*i0 + i1] = %1
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.steps import Branch, Fallback, ForLoop, GemmOp, LoopNest, RoutineStep, Step
from sardonyx.compiler.loop_ir.tensors import COUNTING, Buffer, Tensor
from sardonyx.ir.dims import Shape
from sardonyx.ir.graph import Node
from sardonyx.ir.scalar import Scalar


def format_plan(plan: Plan) -> str:
    return "\n".join(_Printer(plan).lines())


def format_step(plan: Plan, step: Step) -> str:
    return "\n".join(_Printer(plan).step(step))


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._names = {tensor.buffer: name for name, tensor in (*plan.outputs.items(), *plan.inputs.items())}
        self._serials: Counter[str] = Counter()
        for step in (*plan.steps, *plan.update_steps):
            for buffer in (*step.reads(), *step.writes()):
                self._name(buffer)

    def lines(self) -> Iterator[str]:
        inputs, outputs = {tensor.buffer for tensor in self._plan.inputs.values()}, self._plan.output_buffers
        for buffer, name in self._names.items():
            role = "input" if buffer in inputs else "output" if buffer in outputs else "temporary"
            role = "constant" if buffer.constant else "shape" if buffer.symbolic else role
            if buffer is not COUNTING:
                yield f"{role} {name}: {buffer.dtype}[{buffer.size}]"
        for step in (*self._plan.steps, *self._plan.update_steps):
            yield from self.step(step)
        for name, (tensor, axis, count) in self._plan.bounded.items():
            yield f"{name} = the first {self._element(count, ())} of {self._name(tensor.buffer)} along axis {axis}"
        if self._plan.rest:
            yield f"graph break  # {_operators(self._plan.rest.nodes)}"

    def step(self, step: Step) -> Iterator[str]:
        comment = f"  # {_operators(step.nodes)}" if step.nodes else ""
        match step:
            case LoopNest():
                indices = _indices("i", step.space)
                reduced = f" reducing {', '.join(indices[axis] for axis in sorted(step.reduced))}" * bool(step.reduced)
                yield f"loop {_ranges(indices, step.space)}{reduced}:{comment}"
                yield from _indented(self._loop_body(step, indices))
            case ForLoop():
                test = f" while {self._element(step.condition, ())}" if step.condition else ""
                yield f"for {self._name(step.counter.buffer)} < {step.iterations}{test}:{comment}"
                yield from self._block([*step.body, *step.latch])
            case Branch():
                yield f"if {self._element(step.condition, ())}:{comment}"
                yield from (*self._block(step.if_true), "else:", *self._block(step.if_false))
            case RoutineStep():
                yield f"{self._flow(step, step.routine.name)}{comment}"
            case Fallback():
                yield f"{self._flow(step, 'fallback')}{comment}: {step.reason}"

    def _block(self, steps: Iterable[Step]) -> Iterator[str]:
        return _indented(line for step in steps for line in self.step(step))

    def _loop_body(self, loop: LoopNest, indices: Sequence[str]) -> Iterator[str]:
        if loop.a_producer:
            yield from self.step(loop.a_producer)
        if loop.gemm:
            yield self._gemm(loop.gemm, indices)
        names: dict[Scalar, str] = {}
        numbers = itertools.count()
        for each in loop.expressions():
            if each.operation == "constant":
                names[each] = repr(each.detail)
                continue
            words = [names[operand] for operand in each.operands]
            if isinstance(each.detail, Tensor):
                words.insert(0, self._element(each.detail, indices))
            elif each.detail is not None:
                words.insert(0, f"({each.detail})")
            names[each] = f"%{next(numbers)}"
            yield f"{names[each]}: {each.dtype} = {each.operation} {', '.join(words)}".rstrip()
        for store in loop.stores:
            offset = "" if store.offset is None else f" + {names[store.offset]} bytes"
            how = f"{store.combine or ''}= {names[store.value]}{' if changed' * store.if_changed}"
            yield f"{self._element(store.tensor, indices)}{offset} {how}"

    def _gemm(self, gemm: GemmOp, indices: Sequence[str]) -> str:
        batch, outer = gemm.batch_rank, gemm.batch_rank + gemm.row_rank
        a_k, b_k = gemm.a.shape[outer:], gemm.b.shape[batch:-1]
        k = _indices("k", a_k)
        a = self._element(gemm.a, [*indices[:outer], *k])
        b = self._element(gemm.b, [*indices[:batch], *(k if a_k == b_k else _indices("l", b_k)), indices[-1]])
        return f"gemm over {_ranges(k, a_k)}: {a} @ {b}"

    def _flow(self, step: Step, operation: str) -> str:
        written, read = (", ".join(map(self._name, each)) for each in (step.writes(), step.reads()))
        return f"{written} = {operation} ({read})"

    def _element(self, tensor: Tensor, indices: Sequence[str]) -> str:
        terms = [
            index if stride == 1 else f"({stride})*{index}" if " " in str(stride) else f"{stride}*{index}"
            for index, stride in zip(indices, tensor.strides, strict=False)
            if stride != 0
        ]
        address = " + ".join([*terms, str(tensor.offset)] if tensor.offset != 0 or not terms else terms)
        return address if tensor.buffer is COUNTING else f"{self._name(tensor.buffer)}[{address}]"

    def _name(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            prefix = "c" if buffer.constant or buffer.symbolic else "t"
            self._names[buffer] = f"{prefix}{self._serials[prefix]}"
            self._serials[prefix] += buffer is not COUNTING
        return self._names[buffer]


def _indices(prefix: str, shape: Shape) -> list[str]:
    return [f"{prefix}{axis}" for axis in range(len(shape))]


def _ranges(indices: Sequence[str], shape: Shape) -> str:
    return f"({', '.join(f'{index} < {size}' for index, size in zip(indices, shape, strict=True))})"


def _operators(nodes: Sequence[Node]) -> str:
    return ", ".join(node.op_type for node in dict.fromkeys(nodes))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
