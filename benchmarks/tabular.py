"""Tree ensembles and table pipelines, fitted to synthetic data and converted with the converters' defaults."""

import os
import pickle
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

FEATURES, ROWS = 28, 2000
_TRAINING_ROWS = 8000


@cache
def table(classes=2, missing=0.0, categorical=0):
    """Rows and labels. The first `categorical` columns hold the codes of 20 categories, in no useful order."""
    from sklearn.datasets import make_classification

    x, y = make_classification(
        ROWS + _TRAINING_ROWS, FEATURES, n_informative=16, n_classes=classes, flip_y=0.05, random_state=0
    )
    random = np.random.default_rng(0)
    x[:, :categorical] = random.permutation(20)[np.clip(x[:, :categorical] * 3 + 10, 0, 19).astype(int)]
    x[random.random(x.shape) < missing] = np.nan
    return x.astype(np.float32), y


@cache
def frame():
    """Eight columns of numbers, some missing, and three of strings."""
    import pandas as pd

    x, y = table(missing=0.02)
    columns = {f"number{index}": x[:, index] for index in range(8)}
    codes = np.clip(np.nan_to_num(x[:, 8:11]) * 2 + 6, 0, 11).astype(int)
    columns |= {f"category{index}": [f"kind {code}" for code in codes[:, index]] for index in range(3)}
    return pd.DataFrame(columns), np.array(["no", "yes"])[y]


@cache
def documents():
    """Texts of 40 words from a vocabulary of 3,000, with Zipf's frequencies, on four topics."""
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(list("abcdefghijklmnop"), random.integers(2, 9))) for _ in range(3000)])
    topics = random.integers(0, 4, 2 * ROWS)
    ranks = (random.zipf(1.3, (len(topics), 40)) + topics[:, None] * 7) % len(words)
    return np.array([" ".join(row).capitalize() + "." for row in words[ranks]], object), topics


def _fitted(estimator, x, y, **options):
    return estimator.fit(x[ROWS:], y[ROWS:], **options)


def _matrix_input():
    from onnxmltools.convert.common.data_types import FloatTensorType

    return [("X", FloatTensorType([None, FEATURES]))]


def _lightgbm(trees, categorical=0):
    import lightgbm
    import onnxmltools

    x, y = table(categorical=categorical)
    estimator = lightgbm.LGBMClassifier(n_estimators=trees, num_leaves=63, learning_rate=0.02, n_jobs=1, verbose=-1)
    _fitted(estimator, x, y, categorical_feature=list(range(categorical)) or "auto")
    return onnxmltools.convert_lightgbm(estimator, initial_types=_matrix_input()), {"X": x[:ROWS]}, estimator


def _xgboost():
    import onnxmltools
    import xgboost

    x, y = table(classes=5, missing=0.1)
    estimator = _fitted(xgboost.XGBClassifier(n_jobs=1), x, y)
    return onnxmltools.convert_xgboost(estimator, initial_types=_matrix_input()), {"X": x[:ROWS]}, estimator


def _scikit_learn(estimator, x, y, **options):
    from skl2onnx import to_onnx

    return to_onnx(_fitted(estimator, x, y), x[:1], **options), {"X": x[:ROWS]}, None


def _random_forest(labels=(0, 1)):
    from sklearn.ensemble import RandomForestClassifier

    x, y = table()
    return _scikit_learn(RandomForestClassifier(random_state=0), x, np.array(labels)[y])


def _svm():
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    x, y = table(classes=3)
    return _scikit_learn(make_pipeline(StandardScaler(), SVC(probability=True)), x[: ROWS + 1000], y[: ROWS + 1000])


def _logistic_regression():
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return _scikit_learn(make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression()), *table(missing=0.02))


def _mixed_columns():
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    x, y = frame()
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), list(x.columns[:8])),
        (OneHotEncoder(handle_unknown="ignore"), list(x.columns[8:])),
    )
    model, *_ = _scikit_learn(make_pipeline(columns, LogisticRegression()), x, y)
    return model, {name: x[[name]].to_numpy()[:ROWS].copy() for name in x}, None


def _tf_idf():
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    x, y = documents()
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    # ONNX Runtime needs the model's locale to be installed, and many machines lack the default one.
    options = {TfidfVectorizer: {"locale": "C"}}
    model, *_ = _scikit_learn(pipeline, x, y, initial_types=[("X", StringTensorType([None, 1]))], options=options)
    return model, {"X": x[:ROWS, None]}, None


RECIPES = {
    "lightgbm": lambda: _lightgbm(500),
    "random-forest": _random_forest,
    "random-forest-strings": lambda: _random_forest(("no", "yes")),
    "xgboost": _xgboost,
    "lightgbm-categorical": lambda: _lightgbm(200, categorical=6),
    "lightgbm-100": lambda: _lightgbm(100),
    "lightgbm-1000": lambda: _lightgbm(1000),
    "logistic-regression": _logistic_regression,
    "mixed-columns": _mixed_columns,
    "tf-idf": _tf_idf,
    "svm": _svm,
}


def fetch(name):
    """The model's file, its feeds of `ROWS` rows, and the booster that it came from, if any. They are made once."""
    folder = Path(platformdirs.user_cache_dir("sardonyx"), "benchmarks")
    path, rest = folder / f"{name}.onnx", folder / f"{name}.pickle"
    if not rest.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"):
            model, feeds, booster = RECIPES[name]()
        path.write_bytes(model.SerializeToString())
        (partial := rest.with_suffix(f".{os.getpid()}.partial")).write_bytes(
            pickle.dumps((feeds, pickle.dumps(booster)))
        )
        partial.replace(rest)
    return str(path), *pickle.loads(rest.read_bytes())
