"""Pipelines that skl2onnx converts, against ONNX Runtime."""

from functools import cache

import numpy as np
import pytest
from onnx import helper
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.base import is_classifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import sardonyx as sx
from tests.support.matching import assert_describes, assert_same
from tests.support.oracle import onnxruntime_results
from tests.support.text_models import inferred_types

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

generator = np.random.default_rng(48)
X = generator.normal(size=(150, 5)).astype(np.float32)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2]
TARGETS = {
    "binary": (SIGNAL > 0).astype(np.int64),
    "named": np.array(["low", "middle", "high"])[np.digitize(SIGNAL, [-0.5, 0.5])],
    "real": SIGNAL,
}
SEEDED = {"n_estimators": 7, "random_state": 0}

CLASSIFIERS = {
    "forest": lambda: [ensemble.RandomForestClassifier(**SEEDED)],
    "boosting": lambda: [ensemble.GradientBoostingClassifier(**SEEDED)],
    "svm": lambda: [preprocessing.StandardScaler(), svm.SVC()],
    "svm_probabilities": lambda: [svm.SVC(kernel="poly", probability=True, random_state=0)],
    "linear_svm": lambda: [svm.LinearSVC(random_state=0)],
    "logistic": lambda: [
        SimpleImputer(),
        preprocessing.Normalizer(),
        SelectKBest(k=3),
        linear_model.LogisticRegression(),
    ],
}
REGRESSORS = {
    "forest": lambda: [ensemble.RandomForestRegressor(**SEEDED)],
    "boosting": lambda: [ensemble.GradientBoostingRegressor(**SEEDED)],
    "svm": lambda: [svm.SVR()],
    "ridge": lambda: [preprocessing.Binarizer(threshold=0.1), linear_model.Ridge()],
}
CASES = [
    *((name, target, zipmap) for name in CLASSIFIERS for target in ("binary", "named") for zipmap in (False, True)),
    *((name, "real", False) for name in REGRESSORS),
]


def convert(pipeline, input_type, zipmap=False):
    has_option = is_classifier(pipeline) and not isinstance(pipeline, svm.LinearSVC)
    options = {id(pipeline): {"zipmap": zipmap}} if has_option else None
    return to_onnx(pipeline, initial_types=[("x", input_type)], options=options)


@cache
def fitted(name, target):
    steps = (REGRESSORS if target == "real" else CLASSIFIERS)[name]()
    return (make_pipeline(*steps) if len(steps) > 1 else steps[0]).fit(X[:100], TARGETS[target][:100])


def assert_matches(model, x, device):
    evaluator = sx.Evaluator(model, device)
    results = evaluator.run(None, {"x": x})
    assert_same(results, onnxruntime_results(model, {"x": x}), 1e-4, 1e-5)
    types = inferred_types(model)
    for name, result in zip(evaluator.output_names, results, strict=True):
        assert_describes(types[name], result, {})
    return results


@pytest.mark.parametrize(("name", "target", "zipmap"), CASES)
def test_numeric_pipeline(name, target, zipmap, device):
    pipeline = fitted(name, target)
    predictions = assert_matches(convert(pipeline, FloatTensorType([None, 5]), zipmap), X[100:], device)[0]
    if target != "real":
        assert predictions.tolist() == pipeline.predict(X[100:]).tolist()


@pytest.mark.parametrize("zipmap", [False, True])
def test_tf_idf_pipeline(zipmap, device):
    sentence = "The a quick brown Fox jumps over lazy dog, and it's not 42 cats!"
    words = np.array(sentence.split())
    texts = np.array([" ".join(generator.choice(words, size)) for size in generator.integers(2, 12, 60)], object)
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), stop_words=["over"])
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(texts[:40], TARGETS["named"][:40])
    model = convert(pipeline, StringTensorType([None, 1]), zipmap)
    for node in model.graph.node:
        if node.op_type == "StringNormalizer":  # ONNX Runtime's default locale is not installed everywhere.
            node.attribute.append(helper.make_attribute("locale", "C"))
    assert_matches(model, texts[40:, None], device)


def test_categorical_pipeline(device):
    x = generator.choice(["red", "green", "blue"], (60, 2)).astype(object)
    pipeline = make_pipeline(preprocessing.OneHotEncoder(), linear_model.Ridge()).fit(x[:40], SIGNAL[:40])
    assert_matches(convert(pipeline, StringTensorType([None, 2])), x[40:], device)


def test_dictionary_pipeline(device):
    records = [dict(zip("abcde", row, strict=True)) for row in X.tolist()]
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(records, SIGNAL)
    model = convert(pipeline, DictionaryType(StringTensorType([1]), FloatTensorType([1])))
    assert_matches(model, {"d": 0.25, "a": -1.5, "unseen": 3.0}, device)
