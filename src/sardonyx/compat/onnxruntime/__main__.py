"""Runs a script or a module with Sardonyx in place of ONNX Runtime."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from sardonyx.compat.onnxruntime import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sardonyx.compat.onnxruntime", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as with python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="PROGRAM ...", help="it, and its own arguments")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name the script to run")
    program = arguments.command[0]
    if not arguments.is_module and not os.path.exists(program):
        parser.error(f"there is no script {program!r}")
    sys.argv[:] = arguments.command
    install()
    if arguments.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:  # As with `python script.py`, imports start from the script's folder.
            sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
