"""Every simplification and every proof about dimensions, held to plain integer arithmetic."""

import itertools
import math
import operator
import random

import pytest

from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.algebra import evaluate, exact_quotient

m, n = dims.symbol("m"), dims.symbol("n")
offset = dims.unknown("a test", signed=True)
RUNS = [
    {"m": first, "n": second, str(offset): third}
    for first, second, third in itertools.product((0, 1, 2, 3, 7, 12), (0, 1, 2, 5, 8), (-4, -1, 0, 3))
]


def broadcast_numbers(left, right):
    return (right if left == 1 else left) if min(left, right) >= 0 and (left == right or 1 in (left, right)) else None


#: Each operation on expressions, and on numbers. There, None stands for a run that fails.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, lambda left, right: left // right if right else None),
    (operator.mod, lambda left, right: left % right if right else None),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.broadcast, broadcast_numbers),
]


def draw(generator, depth):
    """A random expression, and its value in each run, which is worked out without the algebra."""
    if depth == 0 or generator.random() < 0.15:
        leaf = generator.choice([m, m, n, n, offset, *generator.choices(range(-3, 7), k=4)])
        return leaf, [run.get(str(leaf), leaf) for run in RUNS]
    symbolic, numeric = generator.choice(OPERATIONS)
    (left, lefts), (right, rights) = draw(generator, depth - 1), draw(generator, generator.randrange(depth))
    values = [None if None in pair else numeric(*pair) for pair in zip(lefts, rights, strict=True)]
    if all(value is None for value in values):
        return left, lefts
    return symbolic(left, right), values


def pairs(seed):
    """Two expressions, and the runs that both survive with their values there."""
    generator = random.Random(seed)
    for _ in range(400):
        (left, lefts), (right, rights) = draw(generator, 3), draw(generator, 2)
        yield left, right, [each for each in zip(RUNS, lefts, rights, strict=True) if None not in each]


@pytest.mark.parametrize("seed", range(3))
def test_simplification_keeps_the_value(seed):
    for left, right, runs in pairs(seed):
        for run, *values in runs:
            assert [evaluate(left, run), evaluate(right, run)] == values, (left, right, run)


@pytest.mark.parametrize("seed", range(3, 6))
def test_proofs_hold_in_every_run(seed):
    for left, right, runs in pairs(seed):
        at_most, equal = dims.at_most(left, right), dims.equal(left, right)
        follows = dims.is_nonnegative_given(left, right)
        for run, first, second in runs:
            assert at_most in (None, first <= second), (left, right, run)
            assert equal in (None, first == second), (left, right, run)
            assert not follows or second < 0 or first >= 0, (left, right, run)


def test_answers_of_an_example_hold_wherever_its_guards_do():
    for left, right, runs in pairs(6):
        for sizes, *_ in runs[::40]:
            with dims.Example(sizes) as example:
                at_most, equal, least = dims.at_most(left, right), dims.equal(left, right), dims.minimum(left, right)
            assert all(guard.holds(sizes) for guard in example.guards)
            for run, first, second in runs[::3]:
                if all(guard.holds(run) for guard in example.guards):
                    expected = first <= second, first == second, min(first, second)
                    assert (at_most, equal, evaluate(least, run)) == expected, (left, right, run)


def test_a_product_divides_exactly():
    for left, right, _ in pairs(7):
        if right != 0:
            assert exact_quotient(left * right, right) == left


def test_a_long_product_of_sums_stays_factored_whatever_the_order():
    generator = random.Random(0)
    sizes = {f"s{index}": generator.randrange(5, 9) for index in range(30)}
    factors = [3, n, *(dims.symbol(name) + generator.choice([-2, 1, 2]) for name in sizes)]
    sizes["n"] = 7
    whole = dims.product(factors)
    assert len(whole.terms) == 1
    assert evaluate(whole, sizes) == math.prod(evaluate(each, sizes) for each in factors)
    for cut in (1, 4, 16, 29):
        generator.shuffle(factors)
        left, right = dims.product(factors[:cut]), dims.product(factors[cut:])
        assert left * right == whole
        assert whole // left == right


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ((m + n) - n, "m"),
        (m * n * 384 // (12 * m), "32*n"),
        (((n + 1) // 2 + 1) // 2, "floor((n + 3)/4)"),
        (4 * n % 2, "0"),
        (dims.minimum(n, 2**63 - 1), "n"),
        (dims.maximum(n // 2, n), "n"),
        (dims.broadcast(dims.minimum(n, 512), n), "n"),
        (dims.broadcast(m, n), "broadcast(m, n)"),
    ],
)
def test_simplest_form(expression, text):
    assert str(expression) == text


def test_a_size_bounds_its_symbols():
    assert dims.is_nonnegative_given(n - 1, 2 * n - 1)
    assert not dims.is_nonnegative_given(n - 2, 2 * n - 1)


def test_sizes_that_cannot_agree_are_refused():
    with pytest.raises(ShapeError, match=r"n and n \+ 1"):
        dims.agree(n, n + 1)
    with pytest.raises(ShapeError, match="do not broadcast"):
        dims.broadcast(n + 2, n + 3)


def test_the_formula_of_a_size_stays_short_through_many_residual_connections():
    size = n
    for layer in range(60):
        size = dims.broadcast(size + layer, size + m)
    assert len(str(size)) < 2000
