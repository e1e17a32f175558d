"""`sardonyx train` on pictures, text, tables and chats, and the use of what it writes."""

import json
import shutil

import numpy as np
import onnx
import pandas as pd
import pytest

import sardonyx as sx
from tests.generation.small_models import write_genai
from tests.support.command import run_command
from tests.support.labelled_data import picture_classifier, write_pictures, write_reviews, write_text_encoder
from tests.support.trainable import examples, initializers, perceptron, text_model


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sardonyx(capsys):
    def run(line, *more, status=0):
        outcome = run_command(capsys, *line.split(), *more, "--threads", 1)
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture
def pictures(tmp_path):
    onnx.save(picture_classifier(), "m.onnx")
    return write_pictures(tmp_path / "pictures")


@pytest.fixture
def table():
    onnx.save(perceptron(), "m.onnx")
    x, labels = examples(60)
    frame = pd.DataFrame(x, columns=list("abcde")).assign(kind=np.array(["x", "y", "z"])[labels])
    frame.to_csv("rows.csv", index=False)
    return frame


def test_pictures(sardonyx, pictures):
    _, out, err = sardonyx("train m.onnx pictures --new-head --flip --crop --lr 0.02 -o out.onnx")
    assert "as for ImageNet" in err and "27 examples to train on, and 3 to validate on, in 3 classes" in err
    assert [line.split() for line in out.splitlines()[2:6]] == [
        *([name, "1", "1", "100.0%"] for name in ("blue", "green", "red")),
        ["all", "3", "3", "100.0%"],
    ]
    _, out, err = sardonyx("run out.onnx -i pictures/green/1.JPG")
    assert out.splitlines()[1].split()[1] == "green" and not err
    # The head is kept now, also for data with only some of its classes.
    shutil.rmtree(pictures / "blue")
    assert "\nred " in sardonyx("train out.onnx pictures --epochs 1 -o again.onnx").out
    assert json.loads(sx.Evaluator("again.onnx").metadata["sardonyx.classes"]) == ["blue", "green", "red"]


def test_text(sardonyx, tmp_path):
    write_text_encoder(tmp_path / "encoder")
    write_reviews(tmp_path / "reviews.csv")
    _, _, err = sardonyx("train encoder reviews.csv --target label --new-head --lr 0.03 --epochs 5 -o tuned")
    assert "the text is column 'review'" in err
    shutil.rmtree("encoder")
    out = sardonyx("run tuned --text", "the film was awful", "--text", "great").out
    assert [line.split()[-2] for line in out.splitlines()[1:]] == ["negative", "positive"]
    (tmp_path / "a.txt").write_text("the film\nwas good\n")
    assert "positive" in sardonyx("run tuned/model.onnx -i a.txt").out
    sardonyx("run tuned -i reviews.csv --keep label --save out.csv")
    written = pd.read_csv("out.csv")
    assert written["prediction"].tolist() == written["label"].tolist()


def test_a_table_is_read_by_the_names_that_it_was_trained_with(sardonyx, table):
    sardonyx("train m.onnx rows.csv --target kind --lr 0.05 --validation-share 0 -o out.onnx")
    table.iloc[:, ::-1].to_excel("other.xlsx")
    sardonyx("run out.onnx -i other.xlsx --save out.csv")
    assert (pd.read_csv("out.csv")["prediction"] == table["kind"]).mean() > 0.85


@pytest.mark.parametrize("labels", [["X", "Y", "Z"], [2, 0, 1]])
def test_a_head_that_is_kept_keeps_its_names(labels, sardonyx, table):
    onnx.save(sx.with_new_head(perceptron(), ["y", "z", "x"]), "m.onnx")
    table.assign(kind=table["kind"].map(dict(zip("xyz", labels, strict=True)))).to_csv("rows.csv", index=False)
    sardonyx("train m.onnx rows.csv --target kind --lr 0.05 --device reference -o out.onnx")
    sardonyx("run out.onnx -i rows.csv --save out.csv --device reference")
    assert (pd.read_csv("out.csv")["prediction"] == table["kind"]).mean() > 0.85


def test_the_best_epoch_is_written(sardonyx, table):
    """The validation file has the wrong labels, so training only makes things worse."""
    table.assign(kind=table["kind"].map({"x": "y", "y": "z", "z": "x"})).to_parquet("wrong.parquet")
    command = "train m.onnx rows.csv --target kind --new-head --validation wrong.parquet --lr 0.02 --device reference"
    assert "kept epoch 1 of 3" in sardonyx(f"{command} --patience 2 -o best.onnx").out
    sardonyx(f"{command} --epochs 1 --keep-last -o first.onnx")
    np.testing.assert_equal(initializers(onnx.load("best.onnx")), initializers(onnx.load("first.onnx")))


def test_rates_groups_and_starting_from_a_head(sardonyx, table):
    command = "train m.onnx rows.csv --target kind --new-head --epochs 1 --device reference"
    err = sardonyx(f"{command} --trainable new_head --class-weights balanced --label-smoothing 0.1 -o head.onnx").err
    assert "learning rate 0.001 for 2 weights" in err
    sardonyx(f"{command} --start-from head.checkpoint.safetensors --group-lr new_head*=0 -o all.onnx")
    head, whole = (initializers(onnx.load(name)) for name in ("head.onnx", "all.onnx"))
    assert np.array_equal(head["new_head.weight"], whole["new_head.weight"])
    assert np.array_equal(head["w1"], initializers(perceptron())["w1"]) and not np.array_equal(head["w1"], whole["w1"])


def test_numbers_to_predict_and_arrays_with_a_new_head(sardonyx, table):
    table.assign(kind=table["a"] * 2).to_csv("rows.csv", index=False)
    sardonyx("train m.onnx rows.csv --target kind --new-head --loss mse --lr 0.05 --device reference -o out.onnx")
    sardonyx("run out.onnx -i rows.csv --save out.csv")
    assert np.corrcoef(pd.read_csv("out.csv")["y"], table["a"])[0, 1] > 0.95
    np.savez("data.npz", x=examples(8)[0], y=np.arange(8) % 4)
    sardonyx("train m.onnx data.npz --new-head --device reference -o four.onnx")
    assert sx.Evaluator("four.onnx").outputs[0].shape[1] == 4


def test_a_batch_size_that_cannot_be_opened_is_made_up_by_accumulation(sardonyx, table):
    nodes = "m = ReduceMean(x) c = Sub(x, m) y = MatMul(c, w)"
    onnx.save(text_model(f"(float[1, 5] x) => (float[1, 3] y) {{ {nodes} }}", w=(5, 3)), "m.onnx")
    err = sardonyx("train m.onnx rows.csv --target kind --new-head --epochs 1 --device reference").err
    assert "only batches of 1, so 8 of them make an update" in err


def test_chats(sardonyx, tmp_path):
    write_genai(tmp_path / "model")
    chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}]}
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 20)
    sardonyx("train model chats.jsonl --lora 8 --lr 0.03 --adapters a.safetensors -o tuned/")
    assert (tmp_path / "a.safetensors").exists() and (tmp_path / "tuned.loss.svg").exists()
    assert sx.Generator("tuned", threads=1).chat(chat["messages"][:1], temperature=0, max_new_tokens=5) == "ok"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "the data has the classes ['blue', 'green', 'red'], but the model has the output [1, 7]: add --new-head"),
        ("--new-head --target label", "--target does not apply to pictures"),
        ("--new-head --validation-share 1", "between 0 and 1"),
        ("--new-head --validation pictures/red", "must hold a folder of pictures for each class"),
        ("--new-head --class-weights heavy", "--class-weights takes"),
        ("--new-head --group-lr 0.1", "--group-lr takes"),
        ("--new-head --lora-alpha 2", "need --lora"),
        ("--new-head -o nowhere/out.onnx", "not a writable folder"),
    ],
)
def test_refusals(options, message, sardonyx, pictures):
    assert message in sardonyx(f"train m.onnx pictures {options}", status=2).err
