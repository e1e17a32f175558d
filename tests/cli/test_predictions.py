"""`sardonyx run` on tables, pictures and text."""

import csv
import json
import tracemalloc

import numpy as np
import onnx
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from tests.support.command import run_command
from tests.support.labelled_data import picture_classifier, write_pictures
from tests.support.models import parse

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(25, 3)).astype(np.float32), columns=["a", "b", "c"])
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=","),
    "parquet": pd.DataFrame.to_parquet,
    "xlsx": pd.DataFrame.to_excel,
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
READERS = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": pd.read_excel}
READERS["jsonl"] = lambda path: pd.read_json(path, lines=True)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("rows.csv", index=False)


def save(text):
    onnx.save(parse(text), "m.onnx")


@pytest.mark.parametrize("suffix", WRITERS)
def test_predictions_are_those_of_scikit_learn(suffix, capsys):
    fitted = LogisticRegression().fit(FRAME, np.array(["low", "high"])[(FRAME["a"] > 0).astype(int)])
    onnx.save(to_onnx(fitted, FRAME.to_numpy()), "m.onnx")
    WRITERS[suffix](FRAME.assign(id=[f"r{row}" for row in range(25)]).set_axis(range(50, 25, -1)), f"in.{suffix}")
    options = "--drop", "id", "--keep", "id", "--batch-size", 10, "--save", f"out.{suffix}"
    status, out, err = run_command(capsys, "run", "m.onnx", "-i", f"in.{suffix}", *options)
    assert status == 0 and f"wrote 25 rows to out.{suffix}" in out, err
    written = READERS[suffix](f"out.{suffix}")
    assert list(written) == ["id", "output_label", "output_probability_high", "output_probability_low"]
    assert written["id"][24] == "r24" and written["output_label"].tolist() == fitted.predict(FRAME).tolist()
    np.testing.assert_allclose(written.iloc[:, 2:], fitted.predict_proba(FRAME), atol=1e-5)


@pytest.mark.parametrize("batch", ["n", 1, 4])
def test_any_batch_size_with_other_inputs_and_formats(batch, capsys):
    save(f"(float[{batch}, 2] x, float[2] factor) => (y) {{ y = Mul(x, factor) }}")
    np.save("two.npy", np.float32([2, 2]))
    command = "run", "m.onnx", "-i", "rows.csv", "-i", "factor=two.npy", "--column", "C", "--column", "a", "--save"
    assert run_command(capsys, *command, "out.npy", "--batch-size", 7).status == 0
    np.testing.assert_array_equal(np.load("out.npy"), 2 * FRAME[["c", "a"]])
    assert run_command(capsys, *command, "out.csv").status == 0
    np.testing.assert_array_equal(pd.read_csv("out.csv", dtype=np.float32), np.load("out.npy"))


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.parquet"])
def test_a_late_bad_row_leaves_the_earlier_file(name, capsys, tmp_path):
    save("(float[n, 3] x) => (y) { y = Neg(x) }")
    with open("rows.csv", "a") as file:
        file.write("1,two,3\n")
    (tmp_path / name).write_text("earlier")
    status, _, err = run_command(capsys, "run", "m.onnx", "-i", "rows.csv", "--save", name, "--batch-size", 5)
    assert status == 2 and "line 27: column 'b' holds 'two'" in err
    assert (tmp_path / name).read_text() == "earlier" and len(list(tmp_path.iterdir())) == 3


def test_the_table_is_not_overwritten_and_results_need_rows(capsys):
    save("(float[n, 3] x) => (y) { y = ReduceSum(x) }")
    assert "would overwrite" in run_command(capsys, "run", "m.onnx", "-i", "rows.csv", "--save", "rows.csv").err
    assert "not one result for each of 25 rows" in run_command(capsys, "run", "m.onnx", "-i", "rows.csv").err


def test_other_commands_read_tables_and_arrays_become_tables(capsys):
    save("(float[n, 3] x) => (y) { y = Neg(x) }")
    assert run_command(capsys, "profile", "m.onnx", "-i", "rows.csv", "--runs", 1).status == 0
    np.save("x.npy", np.ones((1, 3), np.float32))
    run_command(capsys, "run", "m.onnx", "-i", "x.npy", "--save", "out.csv")
    with open("out.csv") as file:
        assert list(csv.reader(file)) == [["y_0", "y_1", "y_2"], ["-1.0"] * 3]


def test_memory_does_not_grow_with_the_rows(capsys):
    save("(float[n, 3] x) => (y) { y = Neg(x) }")
    peaks = []
    for copies in (1, 80, 320):
        pd.concat([FRAME] * copies).to_csv("rows.csv", index=False)
        tracemalloc.start()
        run_command(capsys, "run", "m.onnx", "-i", "rows.csv", "--save", "out.csv", "--device", "reference")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_classifier_from_the_hub_names_its_classes(capsys, tmp_path):
    model = picture_classifier()
    model.graph.node[-1].output[0] = model.graph.output[0].name = "logits"
    onnx.save(model, "m.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {str(label): f"kind{label}" for label in range(7)}}))
    write_pictures(tmp_path / "pictures", 1)
    _, out, err = run_command(capsys, "run", "m.onnx", "-i", "pictures", "--save", "out.csv")
    assert "as for ImageNet" in err and out.count("kind") == 3
    run_command(capsys, "run", "m.onnx", "-i", "pictures", "--save", "scores.npy")
    scores, written = np.exp(np.load("scores.npy")), pd.read_csv("out.csv")
    assert written["prediction"].tolist() == [f"kind{label}" for label in scores.argmax(1)]
    np.testing.assert_allclose(written.iloc[:, 3:], scores / scores.sum(1, keepdims=True), atol=1e-6)
    config = json.loads((tmp_path / "config.json").read_text()) | {"problem_type": "multi_label_classification"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run_command(capsys, "run", "m.onnx", "-i", "pictures", "--save", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[:, 3:], scores / (1 + scores), atol=1e-6)


@pytest.mark.parametrize(
    "stored",
    ["{", '{"kind": "sound"}', '{"kind": "picture", "size": [8, 8], "resize": [99999], "mean": [0], "std": [1]}'],
)
def test_damaged_metadata_is_named(stored, capsys, tmp_path):
    onnx.helper.set_model_props(model := picture_classifier(), {"sardonyx.preprocessing": stored})
    onnx.save(model, "m.onnx")
    write_pictures(tmp_path / "pictures", 1)
    assert "the metadata 'sardonyx.preprocessing'" in run_command(capsys, "run", "m.onnx", "-i", "pictures").err
