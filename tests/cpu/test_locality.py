"""Values that are not stored, or are read early, in a training step."""

import numpy as np
import pytest

import sardonyx as sx
from tests.cpu.plans import compiled, floats, kinds, model_of
from tests.support.matching import assert_same

ROWS, WIDTH = 4000, 64
EMBEDDED = "g (int64[N, 5] x) => (y) { e = Gather(table, x)  y = MatMul(e, w) }"
TIED = "g (int64[N, 5] x) => (y) { e = Gather(table, x)  h = MatMul(e, w)  t = Transpose(table)  y = MatMul(h, t) }"


def trainers(text, optimizer, **options):
    model = model_of(text, table=floats(ROWS, WIDTH) / 8, w=floats(WIDTH, WIDTH) / 8)
    return [
        sx.Trainer(model, "mse", optimizer, device=device, fallback=False, **options) for device in ("cpu", "reference")
    ]


@pytest.mark.parametrize(("text", "outputs"), [(EMBEDDED, WIDTH), (TIED, ROWS)], ids=["embedded", "tied"])
@pytest.mark.parametrize("optimizer", [sx.optim.AdamW(1e-2, eps=1e-4), sx.optim.SGD(0.5, momentum=0.9)], ids=type)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_sparse_gradient_updates_as_a_dense_one(text, outputs, optimizer, accumulate):
    """Tokens repeat, count from the end, come and go, and in one batch outnumber the rows."""
    ours, reference = trainers(text, optimizer, accumulate=accumulate, clip_norm=0.05)
    for seed, batch in enumerate((3, 7, 1, 900 if text is EMBEDDED else 2)):
        x = np.random.default_rng(seed).integers(-10 - 10 * seed, 10, (batch, 5))
        target = floats(batch, 5, outputs)
        assert ours.step(x, target) == pytest.approx(reference.step(x, target), 1e-5)
    assert ours.gradient_norm == pytest.approx(reference.gradient_norm, 1e-5)
    assert_same([*ours.weights.values()], [*reference.weights.values()], 1e-4, 1e-6)


def test_an_embeddings_gradient_takes_no_memory_of_its_size():
    trainer, _ = trainers(EMBEDDED, sx.optim.Adam())
    first, *_ = trainer.plan(np.zeros((3, 5), int), floats(3, 5, WIDTH))
    assert first.arena_bytes < ROWS * WIDTH * 4 / 2


def test_a_token_out_of_range_changes_no_weight():
    trainer, _ = trainers(EMBEDDED, sx.optim.AdamW())
    before = trainer.weights
    with pytest.raises(sx.Error, match=str(ROWS)):
        trainer.step(np.full((3, 5), ROWS), floats(3, 5, WIDTH))
    np.testing.assert_equal(trainer.weights, before)


def test_a_sum_runs_before_a_gemm_that_would_push_its_operand_out_of_the_cache():
    text = "g (float[300, 300] x) => (y, z) { p = MatMul(x, w)  y = MatMul(p, w)  z = ReduceSum(p, first) }"
    evaluator = compiled(model_of(text, w=floats(300, 300), first=np.array([0])))
    assert kinds(evaluator, {"x": floats(300, 300)}) == ["gemm", "reduction", "gemm"]
