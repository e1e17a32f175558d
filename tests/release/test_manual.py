"""The manual's Python examples run, and its links lead somewhere."""

import os
import re
import runpy
import unittest
from pathlib import Path

import numpy as np
import onnx
import pytest

import sardonyx as sx
from tests.generation.small_models import write_genai
from tests.support import hub
from tests.support.labelled_data import picture_classifier, write_pictures, write_reviews, write_text_encoder

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def examples_of(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def what_the_reader_has(input_name):
    """The model.onnx and the arrays that the pages take for granted."""
    generator = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        example (float[batch, 8] {input_name}) => (float[batch, 3] y)
        {{ hidden = Relu({input_name})  y = MatMul(hidden, w) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(generator.standard_normal((8, 3), np.float32), "w"))
    onnx.save(model, "model.onnx")
    x, labels = generator.standard_normal((40, 8), np.float32), generator.integers(0, 3, 40)
    return {
        **dict.fromkeys(("x", "images", "held_out", "a", "b"), x),
        **dict.fromkeys(("labels", "held_out_labels"), labels),
        "model": model,
        "node": onnx.helper.make_node("Add", ["a", "b"], ["y"]),
    }


def write_what_the_reader_tunes(folder):
    """Small stand-ins for the models and the data of the three jobs."""
    onnx.save(picture_classifier(), "resnet50.onnx")
    write_pictures(folder / "pictures", 3)
    write_text_encoder(folder / "minilm")
    write_reviews(folder / "reviews.csv", 10)
    write_genai(folder / "smollm2-int4")
    (folder / "chats.jsonl").write_text('{"prompt": "hi", "completion": "ok"}\n' * 2)


@pytest.mark.parametrize("name", [name for name in PAGES if examples_of(name)])
def test_examples_run(name, tmp_path, monkeypatch):
    """A page's examples run in order, and so do the tests that they define."""
    monkeypatch.chdir(tmp_path)
    # Listing the standard's cases would generate them all, and tests/compat already runs them through the backend.
    monkeypatch.setattr("onnx.backend.test.runner.load_model_tests", lambda **_: [])
    scope = {"__name__": "manual", "os": os, "np": np, "sx": sx}
    scope |= what_the_reader_has("x")
    if name == "training.md":
        write_what_the_reader_tunes(tmp_path)
    for example in examples_of(name):
        exec(compile(example, name, "exec"), scope)
    for key, value in scope.items():
        if key.startswith("test_"):
            value()
        elif key.startswith("Test"):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)(?:#[\w-]+)?\)", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [name for name in PAGES if f"(docs/{name})" not in readme] == ["README.md"]


@pytest.mark.hub
def test_the_similarity_example(capsys):
    hub.minilm()
    runpy.run_path(ROOT / "examples/similarity.py")["main"]()
    assert "Refunds" in capsys.readouterr().out.splitlines()[1]


def test_the_architecture_page_shows_the_real_ir(monkeypatch, capsys):
    monkeypatch.setenv("SARDONYX_DUMP", "all")
    exec(examples_of("architecture.md")[0], {"np": np, "sx": sx})
    listings = re.findall(r"```text\n(# after .*?)```", PAGES["architecture.md"].read_text(encoding="utf-8"), re.DOTALL)
    dump = capsys.readouterr().err
    assert len(listings) == 3 and all(f"{listing}\n" in dump for listing in listings)
