"""Corner cases and errors of the classical, text and signal operators."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special

import sardonyx as sx
from tests.operators.sample import Sample, all_samples, fixed
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.text_models import assert_gives


def changed(name, **attributes):
    sample = all_samples()[f"ai.onnx.ml.{name}-28-0"]
    return replace(sample, attributes=sample.attributes | attributes)


def run(sample, device):
    return sx.Evaluator(sample.model(), device).run(None, sample.feeds)


@pytest.mark.parametrize(("code", "transform"), [(1, lambda scores: special.softmax(scores, 1)), (2, special.expit)])
def test_tree_ensemble_numbers_its_transforms_as_the_standard_does(code, transform, device):
    """ONNX Runtime has these two the other way round."""
    (scores,) = run(changed("TreeEnsemble"), device)
    assert_same(run(changed("TreeEnsemble", post_transform=code), device), [transform(scores)])


@pytest.mark.parametrize("name", ["TreeEnsemble", "TreeEnsembleClassifier", "SVMClassifier", "LinearClassifier"])
def test_no_rows(name, device):
    sample = changed(name)
    expected = [result[:0] for result in run(sample, device)]
    assert_same(run(replace(sample, inputs=[sample.inputs[0][:0]]), device), expected)


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(form, device):
    node = f'y = ai.onnx.ml.CastMap<map_form = "{form}", max_map = 5>(x)'
    assert_gives(parse(f"g (map(int64, float) x) => (float[1, ?] y) {{ {node} }}"), {"x": {3: 0.5, 1: -2.0}}, device)


def test_an_image_that_cannot_be_decoded_is_empty(device):
    assert_same(run(Sample("ImageDecoder", [np.arange(40, dtype=np.uint8)]), device), [np.empty((0, 0, 3), np.uint8)])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (changed("TreeEnsemble", nodes_featureids=[0, 1, 7, 1, 0]), "features 0 to 7, but a row has 3"),
        (changed("TreeEnsemble", nodes_truenodeids=[0, 0, 2, 4, 4]), "a tree has a cycle"),
        (changed("TreeEnsemble", leaf_targetids=[0, 1, 2, 0, 0, 1, 3]), "target 3 is out of range"),
        (changed("LinearRegressor", post_transform="TANH"), "post_transform must be one of"),
        (replace(changed("Normalizer"), inputs=[np.ones((1, 2, 2), "f")]), "a matrix or a vector, but have rank 3"),
        (changed("OneHotEncoder", zeros=0), "'b' is not one of the categories"),
        (Sample("RegexFullMatch", [np.array(["a"], object)], {"pattern": r"(a)\1"}), "not a valid RE2 pattern"),
        (Sample("DFT", [np.ones((2, 4, 3), "f")]), "must be 1 .real. or 2 .complex., but is 3"),
        (Sample("STFT", [np.ones((1, 9, 1), "f"), fixed(0)]), "frame_step must be at least 1, but is 0"),
    ],
)
def test_errors(sample, message, device):
    with pytest.raises(sx.Error, match=message):
        run(sample, device)
