import json
from html.parser import HTMLParser

import onnx
import pytest

from tests.support.command import run_command
from tests.support.faults import wrong_at
from tests.support.models import residual_stack

NAME = '</td><script>alert("x")</script>[red]\x1b[2J$title'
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


def test_names_stay_text_in_a_page_that_needs_nothing_else(model, capsys, tmp_path):
    run_command(capsys, "compare", model, *FAULTY, "--html", "report.html")
    tags, links, texts = [], [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: (
        tags.append(tag),
        links.extend(value for key, value in attributes if key in ("src", "href")),
    )
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    assert (tags.count("script"), tags.count("circle")) == (1, 20)
    assert all(link.startswith("#") for link in links)
    assert NAME.replace("\x1b", r"\x1b") in texts
