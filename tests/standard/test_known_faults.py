"""The models in cases/, which other engines have got wrong."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.text_models import assert_gives

FOLDERS = sorted(path.parent for path in (Path(__file__).parent / "cases").glob("*/case.json"))


def arrays(entries):
    return {name: np.array(each["values"], each["dtype"]).reshape(each["shape"]) for name, each in entries.items()}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_case(folder, device):
    case = json.loads((folder / "case.json").read_text())
    (model,) = folder.glob("model.*")
    assert_gives(model, arrays(case["inputs"]), device, list(arrays(case["outputs"]).values()))
