"""Unchanged libraries, on ONNX Runtime and on the drop-in. Each library chooses its own threads.

No extra has them: pip install rapidocr fastembed magika silero-vad piper-tts optimum-onnx, in an environment of their
own, since Optimum needs an older transformers than the torch extra has. One that is absent is left out.

Both suites come from the same processes, so run them together.
"""

import statistics
import tempfile
from functools import cache, partial

from benchmarks.engines import JUDGE, OURS
from benchmarks.libraries.running import LIBRARIES, check, run
from benchmarks.results import Row

#: For how long each process repeats its work after the first time.
WARM_SECONDS = 1.0


def measure(seconds_of, program, name, settings):
    if reason := LIBRARIES[program].why_absent:
        print(f"left out: {reason}")
        return []
    figures = {
        engine: statistics.median(seconds for report in reports for seconds in seconds_of(report))
        for engine, reports in _reports(program, settings).items()
    }
    return [Row(name, figures)]


@cache
def _reports(program, settings):
    library, reports = LIBRARIES[program], {OURS: [], JUDGE: []}
    with tempfile.TemporaryDirectory() as folder:
        turn = partial(run, program=program, arguments=library.arguments(), SARDONYX_CACHE_DIR=folder)
        turn(OURS, seconds=0)  # This fills the cache.
        for _ in range(1 if settings.quick else 2):
            for engine, each in reports.items():
                each.append(turn(engine, seconds=WARM_SECONDS))
            check(reports[OURS][-1], reports[JUDGE][-1], library)
    return reports


def _workloads(seconds_of):
    return {f"{program}-library".replace("_", "-"): partial(measure, seconds_of, program) for program in LIBRARIES}


SUITES = {
    "libraries": ("Unchanged libraries on the drop-in, once warm", _workloads(lambda report: report.warm)),
    "library-scripts": (
        "Unchanged libraries on the drop-in: a whole script that does the work once, with cached code",
        _workloads(lambda report: [report.script]),
    ),
}
