import json
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

from tests.comparison.quantized_models import convolutional, images, static
from tests.support.command import run_command
from tests.support.faults import wrong_at
from tests.support.models import residual_stack

NAME = '</td><script>alert("x")</script>[red]\x1b[2J$title'
SHOWN_NAME = NAME.replace("\x1b", r"\x1b")
BACKEND = wrong_at(NAME)
FAULTY = "--engines", f"reference,{__name__}:BACKEND"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = residual_stack(5)
    proto.graph.node[6].name = proto.graph.node[6].output[0] = proto.graph.node[7].input[0] = NAME
    onnx.save(proto, "model.onnx")
    return "model.onnx"


def test_exit_status(model, capsys):
    status, out, _ = run_command(capsys, "compare", model, "--size", "batch=3")
    assert (status, out.splitlines()[-1]) == (0, "reference and cpu agree.")
    assert "float32[3, 8]" in out
    assert run_command(capsys, "compare", model, model).status == 0
    assert run_command(capsys, "compare", model, *FAULTY).status == 1
    assert run_command(capsys, "compare", model, *FAULTY, "--rtol", "0.1").status == 0
    for engines in ("cpu", "cpu,gpu", "cpu,json"):
        status, _, err = run_command(capsys, "compare", model, "--engines", engines)
        assert (status, err.count("\n")) == (2, 1)


def test_the_reduced_model_fails_by_itself(model, capsys):
    out = run_command(capsys, "compare", model, *FAULTY, "--reduce", "bug").out
    assert "\x1b" not in out
    assert r"[red]\x1b[2J" in out
    assert len(onnx.load("bug/model.onnx").graph.node) == 1
    assert run_command(capsys, "compare", "bug/model.onnx", "-i", "bug", *FAULTY).status == 1
    assert "new or empty folder" in run_command(capsys, "compare", model, *FAULTY, "--reduce", "bug").err


def test_json(model, capsys):
    report = json.loads(run_command(capsys, "compare", model, *FAULTY, "--json").out)
    assert (report["agree"], report["fault"]["nodes"][0]["name"], len(report["values"])) == (False, NAME, 20)


def read_page(path):
    """Its tags and its texts. Every link must lead to a place in the page."""
    tags, attributes, texts = [], [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.extend(pairs))
    parser.handle_data = texts.append
    parser.feed(path.read_text("utf-8"))
    places = {f"#{value}" for key, value in attributes if key == "id"}
    assert {value for key, value in attributes if key in ("src", "href")} <= places
    return tags, texts


def test_names_stay_text_in_a_page_that_needs_nothing_else(model, capsys, tmp_path):
    run_command(capsys, "compare", model, *FAULTY, "--html", "report.html")
    tags, texts = read_page(tmp_path / "report.html")
    assert (tags.count("script"), tags.count("circle")) == (1, 20)
    assert SHOWN_NAME in texts


def test_layers_are_ranked_in_the_terminal_and_in_the_page(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = convolutional("conv2")
    conv, relu, reader = model.graph.node[5:8]
    conv.name = relu.output[0] = reader.input[0] = NAME
    onnx.save(model, "float.onnx")
    onnx.save(static(model, "QDQ", images()), "int8.onnx")
    np.savez("x.npz", **images())
    arguments = "compare", "float.onnx", "int8.onnx", "--engines", "reference"
    status, out, _ = run_command(capsys, *arguments, "-i", "x.npz", "--html", "report.html")
    heading, worst, *others = out.split("\n\n")[1].splitlines()
    assert (status, heading.split()[:3], len(others)) == (1, ["layer", "operators", "impact"], 7)
    assert worst.startswith(f"{SHOWN_NAME}  Conv+Relu")
    tags, texts = read_page(tmp_path / "report.html")
    assert (tags.count("script"), tags.count("table")) == (1, 3)
    assert texts[texts.index("Conv+Relu") - 1] == SHOWN_NAME
    assert "inputs were generated" not in out
    assert "inputs were generated" in run_command(capsys, *arguments).out
