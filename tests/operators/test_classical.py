"""Corner cases and errors of the classical, text and signal operators."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from sklearn.utils import murmurhash3_32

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


@pytest.mark.parametrize(
    "pattern", ["[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\b\w+\b", r"\w{2,}", r"[^ ,\d]+", "[é.a][é.a]+", r"\d+", "[a-c]+?"]
)
def test_simple_token_patterns_match_as_in_re2(pattern):
    """In parentheses, the same pattern is not taken for simple, and so goes to RE2."""
    texts = np.array(["".join(row) for row in np.random.default_rng(0).choice([*"abZ_1٣é ,.\n\v"], (50, 20))], object)
    simple, general = (
        run(Sample("Tokenizer", [texts], {"tokenexp": each}, domain="com.microsoft"), "reference")
        for each in (pattern, f"({pattern})")
    )
    assert_same(simple, general)


@pytest.mark.parametrize(("count", "step"), [(1, 1), (2, 1), (300, 1), (1, 2**40), (5, 2**40), (64, 999), (300, 999)])
def test_label_encoder_has_tables_of_any_size(count, step):
    keys = (np.random.default_rng(count).integers(-200, 200, count) * step).tolist()
    queries = [-(2**63), 2**63 - 1, *(number * step + miss for number in range(-202, 203) for miss in (0, 1))]
    attributes = {"keys_int64s": keys, "values_int64s": list(range(count)), "default_int64": -5}
    sample = replace(changed("LabelEncoder"), inputs=[np.array(queries)], attributes=attributes, domain_version=2)
    positions = {key: position for position, key in enumerate(keys)}
    (found,) = sx.Evaluator(sample.model(), fallback=False).run(None, sample.feeds)
    assert found.tolist() == [positions.get(key, -5) for key in queries]


def test_hashes_do_not_depend_on_how_many_strings_have_one_length(device):
    words = np.array([f"{number:x}é" * (number % 4) for number in range(16, 96)], object)
    hashes = [run(Sample("MurmurHash3", [x], domain="com.microsoft"), device)[0] for x in (words, words[:8])]
    assert hashes[0].tolist() == [murmurhash3_32(word, positive=True) for word in words]
    assert hashes[1].tolist() == hashes[0][:8].tolist()


def test_zip_map_of_many_rows(device):
    scores = np.arange(60, dtype=np.float32).reshape(20, 3)
    (maps,) = run(replace(changed("ZipMap"), inputs=[scores]), device)
    assert [[*each.items()] for each in maps] == [[*zip([7, 2, 4], row, strict=True)] for row in scores.tolist()]


def test_strings_are_checked_at_every_run():
    evaluator = sx.Evaluator(parse("(string[1] x) => (y) { y = StringConcat(x, x) }"))
    assert [evaluator.run(None, {"x": np.array([x], object)})[0][0] for x in ("a", "b", b"c")] == ["aa", "bb", "cc"]
    with pytest.raises(sx.Error, match="holds None"):
        evaluator.run(None, {"x": np.array([None], object)})


def test_results_of_host_steps_outlive_the_next_run():
    nodes = 'n = Neg(x)  y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(n)  s = Cast<to = 8>(n)'
    evaluator = sx.Evaluator(parse(f"(float[1, 2] x) => (y, s) {{ {nodes} }}"))
    results = [evaluator.run(None, {"x": np.float32([[x, 5]])}) for x in (1, 2, 3)]
    assert [(maps, float(strings[0, 0])) for maps, strings in results] == [
        ([{"a": -x, "b": -5}], -x) for x in (1, 2, 3)
    ]
