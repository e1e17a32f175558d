"""The command line."""

import argparse
import os
import traceback
from importlib.metadata import version
from pathlib import Path

from benchmarks import machine, models, page, results
from benchmarks.engines import OURS
from benchmarks.measuring import Settings
from benchmarks.suites import SUITES


def main():
    parser = _parser()
    options = parser.parse_args()
    if options.export:
        print(*map(models.path_of, (*models.DOWNLOADS, *models.EXPORTS, *models.QUANTIZED)), sep="\n")
        return 0
    if options.write_docs:
        tables = results.read(options.results)
        order = sorted(tables, key=lambda name: list(SUITES).index(name.split()[0]))
        page.rewrite({name: tables[name] for name in order})
        return 0
    everything = {workload for _, workloads in SUITES.values() for workload in workloads}
    if unknown := set(options.names) - SUITES.keys() - everything:
        parser.error(f"no suite or workload is named {', '.join(sorted(unknown))}")

    settings = Settings(options.threads, options.quick, options.torch_compile)
    # A few rounds are for a look, so they stay out of the record that the documentation is written from.
    path = None if options.quick and options.results == results.FILE else options.results
    failed = False
    for suite in [name for name in options.names if name in SUITES] or SUITES:
        if workloads := [
            name for name in SUITES[suite][1] if name in options.names or not everything & {*options.names}
        ]:
            failed |= any(row.failed for row in _run(suite, workloads, settings, path))
    return int(failed)


def _run(suite, workloads, settings, path):
    title, measures = SUITES[suite]
    hardware, rows = machine.description(settings.threads), []
    for workload in workloads:
        print(f"{suite}: {workload}", flush=True)
        try:
            rows += measures[workload](workload, settings)
        except Exception as failure:  # The failure is a result too, and the other workloads still run.
            traceback.print_exc()
            rows.append(results.Row(workload, {OURS: type(failure).__name__}))
    command = f"python -m benchmarks {suite}" + " --torch-compile" * (settings.torch_compile and suite == "training")
    command += " --quick" * settings.quick + f" --threads {settings.threads}" * (settings.threads != Settings.threads)
    if target := os.environ.get("SARDONYX_CPU_TARGET"):
        command = f"SARDONYX_CPU_TARGET={target} {command}"
        suite, title = f"{suite} ({target})", f"{title}, with Sardonyx alone held to {target}"
    versions = ", ".join(f"{name} {version(name)}" for name in ("onnx", "onnxruntime", "openvino", "torch", "llvmlite"))
    table = results.Table(title, command, hardware, versions, rows)
    print(f"\n{page.markdown(table)}", flush=True)
    if path:
        results.record(path, suite, table)
    return rows


def _parser():
    listing = "\n".join(f"  {suite:16} {' '.join(workloads)}" for suite, (_, workloads) in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Race Sardonyx against its peers. A ratio above 1 is a win.",
        epilog=f"suites and their workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="suites, workloads or both; by default, everything")
    parser.add_argument("--quick", action="store_true", help="fewer rounds; recorded only with --results")
    parser.add_argument("--threads", type=int, default=Settings.threads, help="for every engine (default: 2)")
    parser.add_argument("--torch-compile", action="store_true", help="race torch.compile too (minutes to compile)")
    parser.add_argument("--results", type=Path, default=results.FILE, help="the JSON file that results accumulate in")
    parser.add_argument("--export", action="store_true", help="only download and export the models")
    parser.add_argument("--write-docs", action="store_true", help="only rewrite docs/performance.md from the results")
    return parser
