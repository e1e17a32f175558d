"""Sampling, against the definitions written out plainly, and against transformers."""

import numpy as np
import pytest
from scipy import stats

import sardonyx as sx
from sardonyx.generation.sampling import Sampler, Sampling, _draw, candidates, penalized


def cases(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        logits = (random.standard_normal(random.choice([3, 300, 5003])) * random.choice([0.3, 4])).astype(np.float32)
        top_k, top_p = random.choice([0, 2, 50, 400, 9000]), random.choice([1, 0.95, 0.5, 1e-9])
        yield logits, Sampling(float(random.choice([0.2, 1, 3])), int(top_k), float(top_p))


def probabilities(logits, sampling):
    tokens, weights = candidates(logits, logits.max(), sampling)
    result = np.zeros(len(logits))
    result[slice(None) if tokens is None else tokens] = weights / weights.sum()
    return result


def test_probabilities_follow_the_definitions():
    for logits, sampling in cases(200):
        order = np.argsort(-logits)[: sampling.top_k or None]
        weights = np.exp((logits[order].astype(float) - logits.max()) / sampling.temperature)
        weights[weights.cumsum() - weights > sampling.top_p * weights.sum()] = 0
        expected = np.zeros(len(logits))
        expected[order] = weights / weights.sum()
        np.testing.assert_allclose(probabilities(logits, sampling), expected, rtol=1e-4, atol=1e-9)


@pytest.mark.torch
def test_probabilities_are_those_of_transformers():
    torch = pytest.importorskip("torch", reason="the torch extra is not installed")
    transformers = pytest.importorskip("transformers", reason="the torch extra is not installed")
    for logits, sampling in cases(60):
        scores, seen = torch.tensor(logits, dtype=torch.float64)[None], np.array([0, 2, logits.argmax()])
        for processor in (
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
            transformers.TopPLogitsWarper(sampling.top_p),
        ):
            scores = processor(torch.tensor(seen)[None], scores)
        ours = probabilities(penalized(logits, seen, 1.3), sampling)
        np.testing.assert_allclose(ours, scores[0].softmax(0), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("size", [7, 5003])
def test_draws_have_those_probabilities(size):
    logits, likely = np.full(size, -np.inf, np.float32), [0, 1, size // 2, size - 1]
    logits[likely] = np.log([0.1, 0.2, 0.3, 0.4])
    sampler = Sampler(Sampling(1.0), 0, [])
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=size)[likely]
    assert stats.chisquare(counts, [200, 400, 600, 800]).pvalue > 0.01


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
def test_a_token_without_weight_is_never_drawn(uniform):
    weights = np.zeros(5003, np.float32)
    weights[[1500, 1501, 3000]] = 0.1
    assert _draw(weights, uniform) == (3000 if uniform else 1500)


def test_the_penalty_counts_the_prompt_and_what_was_chosen():
    sampler, logits = Sampler(Sampling(repetition_penalty=2), None, [0]), np.array([3, 2.5, 2, 1], np.float32)
    assert [sampler.choose(logits) for _ in range(3)] == [1, 2, 0]


def test_a_tiny_temperature_is_greedy():
    assert Sampler(Sampling(1e-320), 0, []).choose(np.array([-1e20, 2, 1], np.float32)) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_logit_that_is_no_number_is_an_error(bad):
    with pytest.raises(sx.Error, match="a logit of"):
        Sampler(Sampling(), None, []).choose(np.array([1, bad, 3], np.float32))
