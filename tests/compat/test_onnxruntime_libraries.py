"""Unchanged libraries give the same results on the drop-in as on ONNX Runtime.

None of them is in the test extra; benchmarks/suites/libraries.py says how to install them.
"""

import numpy as np
import pytest

from benchmarks.engines import JUDGE, OURS
from benchmarks.libraries.running import LIBRARIES, Library, Report, check, run
from benchmarks.measuring import WrongResult

HUB, TORCH = pytest.mark.hub, pytest.mark.torch
CASES = [
    "rapidocr",
    "magika",
    pytest.param("silero_vad", marks=TORCH),
    *(pytest.param(program, marks=HUB) for program in ("fastembed", "piper")),
    *(
        pytest.param(f"{program} {calls}", marks=(HUB, TORCH))
        for program in ("t5", "whisper")
        for calls in ("run", "IOBinding")
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_results_equal_onnx_runtimes(case):
    program, *options = case.split()
    library = LIBRARIES[program]
    if library.why_absent:
        pytest.skip(library.why_absent)
    try:
        arguments = [*library.arguments(), *options]
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    ours, theirs = (run(engine, program, arguments, seconds=1e-9) for engine in (OURS, JUDGE))
    assert "the whole graph" not in ours.log
    check(ours, theirs, library)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [([1.0], [1.001]), ([1.0], [np.nan]), ([1.0], [1.0, 1.0]), ([1.0], [1]), ([50_000], [50_001]), (["a"], ["b"])],
)
def test_another_result_is_noticed(right, wrong):
    def report(last):
        return Report([{"y": np.array(right)}, {"y": np.array(last)}], [], 0, "")

    check(report(right), report(right), library := Library("module", "package"))
    with pytest.raises(WrongResult):
        check(report(wrong), report(right), library)
