import onnx
import pytest

from scripts.operator_table import PAGE, page


def test_the_operator_table_is_current():
    written = PAGE.read_text(encoding="utf-8")
    if f"onnx {onnx.__version__} defines" not in written:
        pytest.skip("the page lists the versions of another release of onnx")
    assert written == page(), "run `python -m scripts.operator_table`"
