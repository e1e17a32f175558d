import pytest

import sardonyx as sx
from sardonyx.generation.session import Session
from tests.generation.small_models import write_genai


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_genai(tmp_path_factory.mktemp("genai"))


@pytest.fixture
def generator(folder):
    return sx.Generator(folder, threads=1)


@pytest.fixture
def runs(monkeypatch):
    """The first position and the end of each run of a decoder."""
    spans, step = [], Session._step
    monkeypatch.setattr(Session, "_step", lambda self, *span: spans.append(span) or step(self, *span))
    return spans
