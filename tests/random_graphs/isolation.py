"""Checks seeds in a child process, so that an abort or a hang is a finding like any other."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import traceback
from dataclasses import replace
from unittest import mock

from sardonyx.backends.cpu import jit
from tests.random_graphs.trial import Outcome, check

#: A process never unloads a kernel, so it is replaced after this many seeds.
SEEDS_PER_CHILD = 1000
#: The loop IR is verified after each pass. NumPy's threads would only spin on tensors this small.
SETTINGS = {"SARDONYX_VERIFY": "1", "OPENBLAS_NUM_THREADS": "1"}


def outcomes(seeds, cache_folder, check=check, seconds=120):
    """Each seed's outcome, in order. The children share their kernels through `cache_folder`."""
    context, seeds = multiprocessing.get_context("spawn"), list(seeds)
    while seeds:
        receiver, sender = context.Pipe(duplex=False)
        batch = seeds[:SEEDS_PER_CHILD]
        child = context.Process(target=_serve, args=(batch, check, sender), daemon=True)
        with mock.patch.dict(os.environ, SETTINGS, SARDONYX_CACHE_DIR=str(cache_folder)):
            child.start()
        sender.close()
        try:
            receiver.recv()  # Importing does not count against the first seed's time.
            for seed in batch:
                seeds.pop(0)
                if not receiver.poll(seconds):
                    yield Outcome(seed, finding=f"no result after {seconds} seconds")
                    break
                try:
                    outcome = receiver.recv()
                except EOFError:
                    child.join()
                    cause = signal.Signals(-child.exitcode).name if child.exitcode < 0 else f"status {child.exitcode}"
                    yield Outcome(seed, finding=f"the process died with {cause}")
                    break
                yield outcome
        finally:
            child.kill()
            child.join()
            receiver.close()


def _serve(seeds, check, sender):
    faulthandler.enable()
    # Keeping a cache within its capacity means listing it, which is slow with the kernels of a long run.
    jit.KERNELS = replace(jit.KERNELS, capacity=sys.maxsize)
    sender.send(None)
    for seed in seeds:
        try:
            sender.send(check(seed))
        except Exception:
            sender.send(Outcome(seed, finding=traceback.format_exc()))
