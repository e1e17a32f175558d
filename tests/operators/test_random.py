"""Random operators: their distributions and their seeds."""

import numpy as np
import pytest

import sardonyx as sx
from tests.operators.sample import Sample, fixed

COUNT = 20000
ONES = np.ones(COUNT, np.float32)
TRAINING = [ONES, fixed(0.25, np.float32), fixed(True)]

#: An operator, its inputs and attributes, and the chance that a result is at most each of some values.
DISTRIBUTIONS = [
    ("RandomNormal", [], {"shape": [COUNT], "mean": 1.0, "scale": 2.0}, {-1: 0.1587, 1: 0.5, 5: 0.9772}),
    ("RandomNormalLike", [ONES], {}, {-1: 0.1587, 0: 0.5}),
    ("RandomUniform", [], {"shape": [COUNT], "low": -1.0, "high": 3.0}, {-1.001: 0, 0: 0.25, 3: 1}),
    ("RandomUniformLike", [ONES.astype(np.float16)], {}, {0.25: 0.25, 1 - 2**-11: 1}),
    ("Bernoulli", [ONES * 0.2], {}, {0: 0.8, 0.9: 0.8, 1: 1}),
    ("Multinomial", [np.float32([[99, -np.inf, 99 + np.log(3)]])], {"sample_size": COUNT}, {0: 0.25, 1: 0.25, 2: 1}),
    ("Dropout", TRAINING, {}, {0: 0.25, 1.33: 0.25, 1.34: 1}),
]
each_operator = pytest.mark.parametrize("case", DISTRIBUTIONS, ids=[case[0] for case in DISTRIBUTIONS])


def two_draws(case, device, seed=None):
    op_type, inputs, attributes, _ = case
    seeded = {} if seed is None else {"seed": seed if op_type == "Dropout" else float(seed)}
    sample = Sample(op_type, inputs, attributes | seeded)
    evaluator = sx.Evaluator(sample.model(), device)
    return [evaluator.run(None, sample.feeds)[0] for _ in range(2)]


@each_operator
def test_distribution(case, device):
    drawn, _ = two_draws(case, device, seed=7)
    for value, chance in case[-1].items():
        assert abs(np.mean(drawn <= value) - chance) <= 4 * np.sqrt(chance * (1 - chance) / COUNT)


@each_operator
def test_only_a_seed_repeats_the_numbers(case, device):
    first, second = two_draws(case, device, seed=1)
    assert np.array_equal(first, second)
    assert np.array_equal(first, two_draws(case, "reference", seed=1)[0])
    assert not np.array_equal(first, two_draws(case, device, seed=2)[0])
    assert not np.array_equal(*two_draws(case, device))


@pytest.mark.parametrize("case", [case for case in DISTRIBUTIONS if case[0] != "Multinomial"], ids=lambda case: case[0])
def test_seeded_numbers_are_drawn_at_compile_time(case):
    op_type, inputs, attributes, _ = case
    sample = Sample(op_type, inputs, attributes | {"seed": 1 if op_type == "Dropout" else 1.0})
    (drawn,) = sx.Evaluator(sample.model(), fallback=False).run(None, sample.feeds)
    assert np.array_equal(drawn, two_draws(case, "reference", seed=1)[0])


@pytest.mark.parametrize("outputs", [1, 2])
def test_dropout_passes_gradients_through_the_mask_that_it_drew(outputs, device):
    sample = Sample("Dropout", TRAINING, outputs=outputs)
    y, grad = sx.Evaluator(sx.grad(sample.model(), "y0", ["x0"]), device).run(["y0", "x0_grad"], sample.feeds)
    assert 0 < np.count_nonzero(y) < COUNT
    np.testing.assert_allclose(grad, y)


def test_dropout_refuses_a_ratio_of_one(device):
    sample = Sample("Dropout", [ONES, np.array(1, np.float32), fixed(True)])
    with pytest.raises(sx.Error, match=r"ratio must be in \[0, 1\)"):
        sx.Evaluator(sample.model(), device).run(None, sample.feeds)
