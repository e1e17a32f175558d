"""`Evaluator.run` on pandas, Polars and Arrow tables, judged by the scikit-learn pipelines that were exported."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import sardonyx as sx
from tests.support.models import parse

PACKAGES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "batch": pa.RecordBatch.from_pandas,
}


@pytest.fixture(scope="module")
def pipeline():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"Size (m2)": generator.normal(size=30).astype("f"), "city": generator.choice(["Oslo", "Rome", None], 30)},
        index=generator.permutation(30),
    )
    frame.iloc[::4, 0] = np.nan
    columns = (SimpleImputer(), ["Size (m2)"]), (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["city"])
    fitted = make_pipeline(make_column_transformer(*columns), LinearRegression()).fit(frame, generator.normal(size=30))
    return sx.Evaluator(to_onnx(fitted, frame.astype({"city": object}))), frame, fitted.predict(frame)


@pytest.mark.parametrize("package", PACKAGES)
def test_columns_go_to_inputs_by_name_with_missing_values(package, pipeline):
    evaluator, frame, expected = pipeline
    table = PACKAGES[package](frame[["city", "Size (m2)"]].assign(other=1))
    np.testing.assert_allclose(evaluator.run(None, table)[0].ravel(), expected, atol=1e-5)
    assert evaluator.plan(table)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_matrix_takes_all_columns_in_order(package):
    evaluator = sx.Evaluator(parse("(float[n, 3] X) => (y) { y = Identity(X) }"), "reference")
    frame = pd.DataFrame({"x": [0.5, np.nan], "b": [1, 2], "a": [True, False]}, index=[7, 3])
    table = PACKAGES[package](frame)
    for feeds in (table, {"X": table}):
        np.testing.assert_equal(evaluator.run(None, feeds)[0], [[0.5, 1, 1], [np.nan, 2, 0]])
    assert evaluator.run(None, PACKAGES[package](frame[:0]))[0].shape == (0, 3)


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"count": [1, None], "code": ["a", "b"]}, "row 1: column 'count' .* cannot express a missing number"),
        ({"count": [1, 2.5], "code": ["a", "b"]}, "row 1: column 'count' holds 2.5, which does not fit int64"),
        ({"count": pd.to_datetime(["2024-01-02"]), "code": ["a"]}, "which is no number"),
        ({"count": [1], "code": [1234]}, "holds 1234, but the model takes text"),
        ({"count": [1], "codes": ["a"]}, "no column 'code'; did you mean 'codes'"),
    ],
)
def test_what_does_not_fit_is_named(package, columns, message):
    evaluator = sx.Evaluator(parse("(int64[n] count, string[n] code) => (y) { y = Identity(count) }"), "reference")
    with pytest.raises(sx.Error, match=message):
        evaluator.run(None, PACKAGES[package](pd.DataFrame(columns)))


def test_a_float_too_large_to_be_exact_is_no_integer():
    evaluator = sx.Evaluator(parse("(int64[n] x) => (y) { y = Identity(x) }"), "reference")
    with pytest.raises(sx.Error, match="has lost its last digits"):
        evaluator.run(None, pd.DataFrame({"x": [2.0**60]}))


def test_a_missing_string_in_one_feed_is_not_guessed():
    evaluator = sx.Evaluator(parse("(string[n, 1] X) => (y) { y = Identity(X) }"), "reference")
    with pytest.raises(sx.Error, match="row 1: column 'a' has no value"):
        evaluator.run(None, {"X": pd.DataFrame({"a": ["x", None]})})


def test_a_categorical_is_refused_by_trees_that_may_have_learned_its_codes():
    trees = """ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
        nodes_featureids = [1, 0, 0], nodes_modes = ["BRANCH_EQ", "LEAF", "LEAF"], nodes_values = [1.0, 0.0, 0.0],
        nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
        target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [5.0, 7.0]>"""
    model = parse(f"(float[n, 2] X) => (y) {{ y = {trees}(X) }}")
    next(each for each in model.opset_import if each.domain == "ai.onnx.ml").version = 3
    evaluator, frame = sx.Evaluator(model, "reference"), pd.DataFrame({"a": 0.5, "shop": pd.Categorical([1, 2])})
    with pytest.raises(sx.Error, match="column 'shop' is categorical"):
        evaluator.run(None, frame)
    codes = frame.assign(shop=pd.Categorical(frame["shop"].cat.codes))
    assert evaluator.run(None, codes)[0].ravel().tolist() == [7, 5]
