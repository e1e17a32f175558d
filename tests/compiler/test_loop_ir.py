"""The printer, the verifier, and the dump between passes."""

import re
from dataclasses import replace

import pytest

import sardonyx as sx
from sardonyx.compiler.loop_ir.printer import format_plan
from sardonyx.compiler.loop_ir.verifier import VerificationError, verify
from sardonyx.compiler.options import Options
from sardonyx.compiler.pipeline import STAGES
from sardonyx.ir.dtypes import FLOAT64
from sardonyx.ir.scalar import substitute
from tests.cpu.plans import floats, model_of, optimized_plan
from tests.support.models import parse

MODEL = model_of("g (float[n, 8] x) => (y) { h = MatMul(x, w)  r = Relu(h)  y = Softmax(r) }", w=floats(8, 16))


def test_the_printer():
    assert format_plan(optimized_plan(MODEL, x=(3, 8))).splitlines() == [
        "output y: float32[16*n]",
        "input x: float32[8*n]",
        "constant c0: float32[128]",
        "temporary t0: float32[16*n]",
        "loop (i0 < n, i1 < 16):  # MatMul, Relu",
        "  gemm over (k0 < 8): x[8*i0 + k0] @ c0[16*k0 + i1]",
        "  %0: float32 = gemm",
        "  %1: float32 = maximum %0, 0.0",
        "  t0[16*i0 + i1] = %1",
        "loop (i0 < n, i1 < 16) reducing i1:  # Softmax",
        "  %0: float32 = load t0[16*i0 + i1]",
        "  %1: float32 = load t0[16*i0 + i1]",
        "  %2: float32 = reduce (maximum), %1",
        "  %3: float32 = subtract %0, %2",
        "  %4: float32 = exp (not positive), %3",
        "  %5: float32 = reduce (add), %4",
        "  %6: float32 = divide 1.0, %5",
        "  %7: float32 = multiply %4, %6",
        "  y[16*i0 + i1] = %7",
    ]


def change_store(loop, **changes):
    loop.stores[0] = loop.stores[0]._replace(**changes)


def change_tensor(loop, **changes):
    change_store(loop, tensor=loop.stores[0].tensor._replace(**changes))


BREAKAGES = {
    "reduces over no axis": lambda steps: setattr(steps[1], "reduced", frozenset()),
    "no earlier step writes": lambda steps: steps.reverse(),
    "no step writes the output": lambda steps: steps.pop(),
    "outside its buffer": lambda steps: change_tensor(steps[1], offset=1),
    "different values to one element": lambda steps: change_tensor(steps[1], strides=(16, 0)),
    "shape of the iteration space": lambda steps: change_tensor(steps[1], shape=(3, 15)),
    "types of a store": lambda steps: change_store(steps[1], value=steps[1].stores[0].value.astype(FLOAT64)),
    "types of 'gemm'": lambda steps: setattr(steps[0], "gemm", None),
    "writes a constant": lambda steps: change_tensor(steps[0], buffer=steps[0].gemm.b.buffer),
    "other iterations write": lambda steps: change_tensor(steps[1], buffer=steps[0].writes()[0], strides=(1, 3)),
}


@pytest.mark.parametrize(("message", "breakage"), BREAKAGES.items(), ids=BREAKAGES)
def test_the_verifier_finds_what_a_pass_could_break(message, breakage):
    verify(plan := optimized_plan(MODEL, x=(3, 8)), {"n": 3}, "nothing")
    breakage(plan.steps)
    with pytest.raises(VerificationError, match=f"after a bad pass, .*{message}"):
        verify(plan, {"n": 3}, "a bad pass")


NORM = parse("(float[n, 8] x) => (y) <float one = {1}> { y = RMSNormalization<epsilon = 0.25>(x, one) }", 23)


def test_a_statistic_is_one_reduction():
    assert format_plan(optimized_plan(NORM, x=(3, 8))).splitlines()[2:6] == [
        "loop (i0 < n, i1 < 8) reducing i1:  # RMSNormalization",
        "  %0: float32 = load x[8*i0 + i1]",
        "  %1: float32 = load x[8*i0 + i1]",
        "  %2: float32 = reduce (root mean square), %1, 8.0, 0.25",
    ]


def change_statistic(loop, change):
    (value,) = substitute([loop.stores[0].value], lambda each: change(each) if each.operation == "reduce" else each)
    change_store(loop, value=value)


STATISTIC_BREAKAGES = {
    "types of 'reduce'": lambda loop: change_statistic(loop, lambda each: replace(each, operands=each.operands[:1])),
    "varies along a reduced axis": lambda loop: change_statistic(
        loop, lambda each: replace(each, operands=each.operands[:1] * 3)
    ),
    "works in place": lambda loop: change_tensor(loop, buffer=loop.reads()[0]),
}


@pytest.mark.parametrize(("message", "breakage"), STATISTIC_BREAKAGES.items(), ids=STATISTIC_BREAKAGES)
def test_the_verifier_checks_statistics(message, breakage):
    verify(plan := optimized_plan(NORM, x=(3, 8)), {"n": 3}, "nothing")
    breakage(*plan.steps)
    with pytest.raises(VerificationError, match=message):
        verify(plan, {"n": 3}, "a bad pass")


def test_tests_verify_after_each_pass():
    assert Options().verify


@pytest.mark.parametrize(
    ("setting", "expected"), [("all", STAGES), ("lower,fold_constants", ("fold_constants", "lower"))]
)
def test_a_dump(setting, expected, monkeypatch, capsys):
    sx.Evaluator(MODEL).run(None, {"x": floats(3, 8)})  # A dump must show even what is in the cache.
    monkeypatch.setenv("SARDONYX_DUMP", setting)
    sx.Evaluator(MODEL).run(None, {"x": floats(3, 8)})
    assert tuple(re.findall("# after (.*)", capsys.readouterr().err)) == expected


def test_a_dump_of_an_unknown_stage_is_refused(monkeypatch):
    monkeypatch.setenv("SARDONYX_DUMP", "fuse")
    with pytest.raises(sx.Error, match=r"'fuse'.*fuse_into_producers"):
        sx.Evaluator(MODEL).run(None, {"x": floats(3, 8)})
