"""The contrib operators of Qwen3.5, in the forms that their samples leave out."""

import numpy as np
import pytest

import sardonyx as sx
from tests.operators.samples.contrib import contrib, draw, multimodal, recurrent
from tests.support.oracle import onnxruntime_results

FORMS = {
    "more query heads": recurrent(4, 1, 2, scale=0.5),
    "fewer key heads": recurrent(4, 2, 4),
    "positions in turns": multimodal(2, 3, 5, 14, mrope_section=[4, 2, 1], mrope_layout=1),
    "sigmoid gate": contrib("GatedRMSNorm", draw.floats(3, 7), draw.floats(7), draw.floats(3, 7), activation="sigmoid"),
    "no update rate": contrib("LinearAttentionGate", draw.floats(2, 3, 5), draw.floats(5), draw.floats(5)),
}


def run(sample):
    return sx.Evaluator(sample.model(), "reference").run(None, sample.feeds)


@pytest.mark.parametrize("sample", FORMS.values(), ids=FORMS)
def test_results_are_those_of_onnxruntime(sample):
    for ours, theirs in zip(run(sample), onnxruntime_results(sample.model(), sample.feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (recurrent(2, 3, 4), "LinearAttention"),
        (recurrent(2, 2, 2, state_window=3), "state_window=3"),
        (multimodal(2, 3, 5, 14, mrope_section=[4, 3]), "three counts"),
        (multimodal(2, 3, 5, 14, mrope_section=[4, 3, 1]), "pairs"),
    ],
)
def test_what_does_not_fit_is_refused(sample, message):
    with pytest.raises(sx.Error, match=message):
        run(sample)
