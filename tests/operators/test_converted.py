"""Models as skl2onnx and onnxmltools write them with their defaults, against ONNX Runtime on one thread."""

import warnings

import lightgbm
import numpy as np
import onnx
import onnxmltools
import onnxruntime
import pytest
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import sardonyx as sx
from sardonyx.compiler import pipeline
from sardonyx.transforms.patterns.text_vectorizer import merge_text_vectorizers
from sardonyx.transforms.pruning import remove_dead_nodes

_random = np.random.default_rng(0)
X = _random.normal(size=(600, 5)).astype(np.float32)
X[:, 0] = _random.integers(40, size=len(X))
GAPPY = np.where(_random.random(X.shape) < 0.1, np.nan, X).astype(np.float32)
AMOUNT = (X[:, 0] * 7 % 5 - 2 + X[:, 1] * X[:, 2] + _random.normal(size=len(X))).astype(np.float32)
BINARY, CLASSES = (AMOUNT > 0).astype(int), np.digitize(AMOUNT, [-1, 0, 1])
NAMES = np.array(["low", "mid", "high", "top"])[CLASSES]
FEW = {"n_estimators": 6, "random_state": 0}


def scikit_learn(estimator, y, x=X):
    return lambda: (to_onnx(estimator.fit(x, y), x[:1], target_opset={"ai.onnx.ml": 3, "": 21}), x)


def boosted_by_lightgbm(kind, y):
    def convert():
        estimator = kind(**FEW, n_jobs=1, verbose=-1, min_data_per_group=5, cat_smooth=1)
        estimator.fit(GAPPY, y, categorical_feature=[0])
        model = onnxmltools.convert_lightgbm(estimator, initial_types=[("X", FloatTensorType([None, 5]))])
        assert b"BRANCH_EQ" in model.SerializeToString()
        return model, GAPPY

    return convert


def boosted_by_xgboost(kind, y):
    def convert():
        xgboost = pytest.importorskip("xgboost", reason="the test extra has no XGBoost on macOS")
        estimator = getattr(xgboost, kind)(**FEW, n_jobs=1).fit(GAPPY, y)
        return onnxmltools.convert_xgboost(estimator, initial_types=[("X", FloatTensorType([None, 5]))]), GAPPY

    return convert


def scaled(estimator):
    return make_pipeline(SimpleImputer(), preprocessing.StandardScaler(), estimator)


MODELS = {
    "LightGBM, binary": boosted_by_lightgbm(lightgbm.LGBMClassifier, BINARY),
    "LightGBM, names": boosted_by_lightgbm(lightgbm.LGBMClassifier, NAMES),
    "LightGBM, regression": boosted_by_lightgbm(lightgbm.LGBMRegressor, AMOUNT),
    "XGBoost, binary": boosted_by_xgboost("XGBClassifier", BINARY),
    "XGBoost, classes": boosted_by_xgboost("XGBClassifier", CLASSES),
    "XGBoost, regression": boosted_by_xgboost("XGBRegressor", AMOUNT),
    # Ten of these twenty votes add up to more than one half in float32, but not in float64.
    "random forest, ties": scikit_learn(ensemble.RandomForestClassifier(20, random_state=0), BINARY[::-1]),
    "extra trees, names": scikit_learn(ensemble.ExtraTreesClassifier(**FEW), NAMES),
    "gradient boosting": scikit_learn(ensemble.GradientBoostingClassifier(**FEW), CLASSES),
    "gradient boosting, binary": scikit_learn(ensemble.GradientBoostingClassifier(**FEW), BINARY),
    "isolation forest": scikit_learn(ensemble.IsolationForest(n_estimators=3, random_state=0), None),
    "one tree, two targets": scikit_learn(tree.DecisionTreeRegressor(), np.stack([AMOUNT, CLASSES], 1)),
    "logistic regression": scikit_learn(scaled(linear_model.LogisticRegression()), NAMES, GAPPY),
    "SVC": scikit_learn(scaled(svm.SVC(probability=True, random_state=0)), NAMES, GAPPY),
    "SVC, far from 0": scikit_learn(svm.SVC(gamma=0.2), BINARY, X + 1000),
    "SVR": scikit_learn(scaled(svm.SVR(kernel="poly")), AMOUNT, GAPPY),
    "one-hot": scikit_learn(preprocessing.OneHotEncoder(sparse_output=False), None, X[:, :1].astype(np.int64)),
    "ordinal": scikit_learn(preprocessing.OrdinalEncoder(), None, X[:, :1].astype(np.int64)),
}


def on_thresholds(model, x):
    """Rows that are mixed from those of `x`, with half of their features set to a threshold of some node."""
    random = np.random.default_rng(1)
    rows = random.permuted(x, axis=0)
    for node in model.graph.node:
        tables = {each.name: np.array(onnx.helper.get_attribute_value(each)) for each in node.attribute}
        if "nodes_values" in tables and node.input[0] == "X":
            for feature in np.unique(tables["nodes_featureids"]):
                thresholds = random.choice(tables["nodes_values"][tables["nodes_featureids"] == feature], len(rows))
                rows[:, feature] = np.where(random.random(len(rows)) < 0.5, thresholds, rows[:, feature])
    return rows


def assert_as_onnxruntime(model, batches):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, evaluator = onnxruntime.InferenceSession(model.SerializeToString(), options), sx.Evaluator(model)
    for x in batches:
        for result, expected in zip(evaluator.run(None, {"X": x}), session.run(None, {"X": x}), strict=True):
            if isinstance(expected, list):
                assert [[*row] for row in result] == [[*row] for row in expected]
                np.testing.assert_allclose(*([[*row.values()] for row in each] for each in (result, expected)), 0, 1e-5)
            elif expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, 1e-4, 1e-4, strict=True)
            else:
                np.testing.assert_array_equal(result, expected, strict=True)
    return evaluator


@pytest.mark.parametrize("convert", MODELS.values(), ids=MODELS)
def test_numbers(convert):
    with warnings.catch_warnings(action="ignore"):
        model, x = convert()
    rows = on_thresholds(model, x)
    evaluator = assert_as_onnxruntime(model, [rows[:1], rows[1:2], rows])
    in_python = {step.nodes[0].op_type for step in evaluator.plan({"X": rows}) if step.kind == "fallback"}
    assert in_python <= (
        {"ZipMap", "LabelEncoder", "Identity", "Cast"} if b"high" in model.SerializeToString() else {"ZipMap"}
    )


TEXTS = np.array(
    ["The cat sat.", "A dog, a CAT & née 2 dogs", "", "the dog sat; the dog ran", "?", "ran_2 the cat"], object
)


@pytest.mark.parametrize("ngram_range", [(1, 1), (1, 3)])
@pytest.mark.parametrize("is_merged", [False, True])
def test_texts(is_merged, ngram_range, monkeypatch):
    others = [each for each in pipeline.REWRITES if each is not merge_text_vectorizers]
    monkeypatch.setattr(pipeline, "REWRITES", [*others, *[merge_text_vectorizers, remove_dead_nodes] * is_merged])
    estimator = make_pipeline(TfidfVectorizer(ngram_range=ngram_range), linear_model.LogisticRegression())
    model = to_onnx(
        estimator.fit(TEXTS, [0, 1, 2] * 2),
        initial_types=[("X", StringTensorType([None, 1]))],
        options={TfidfVectorizer: {"locale": "C.UTF-8"}},
    )
    model.graph.name += str(is_merged)  # Another key in the cache.
    evaluator = assert_as_onnxruntime(model, [TEXTS[:, None], *TEXTS[[0, 1, 3, 0, 5], None, None]])
    in_python = [step.nodes[0].op_type for step in evaluator.plan({"X": TEXTS[:, None]}) if step.kind != "loop"]
    assert ("TextVectorizer" in in_python, "Tokenizer" in in_python) == (is_merged, not is_merged)
