"""Models that no single proto can hold. The limit is lowered here, so that small ones take the same path."""

import os

import onnx
import pytest

import sardonyx as sx
from sardonyx.comparison import case
from sardonyx.formats import model_files
from tests.support.stored_models import FEEDS, gain_of, save_external, scaling


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    def serialize(proto, serialize=onnx.ModelProto.SerializeToString):
        data = serialize(proto)
        assert len(data) <= 2000, "a proto beyond the limit was serialized"
        return data

    for module in (case, model_files):
        monkeypatch.setattr(module, "LARGEST_PROTO", 2000)
    monkeypatch.setattr(onnx.ModelProto, "SerializeToString", serialize)


@pytest.mark.parametrize("engine", ["cpu", "onnxruntime", "onnx.reference"])
def test_engines_agree(engine, tmp_path):
    for source in (scaling(2), save_external(scaling(2), tmp_path / "model.onnx")):
        report = sx.compare(source, None, ("reference", engine))
        assert (report.agree, len(report.values), report.notes) == (True, 1, [])


def test_a_fault_is_found_and_saved_with_external_data(tmp_path):
    report = sx.compare(scaling(2), FEEDS, ("reference", "onnxruntime"), other=scaling(3))
    assert report.outputs[0].difference.absolute == 1
    report.fault.save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["first", "model.onnx", "model.onnx.data", "test_data_set_0"]
    assert (gain_of(tmp_path / "first" / "model.onnx"), gain_of(tmp_path / "model.onnx")) == (2, 3)
