"""A check that goes wrong in every way. It has its own module so that a child process can import it."""

import os
import signal
import threading

from tests.random_graphs.trial import Outcome


def misbehave(seed):
    if seed == 0:
        os.kill(os.getpid(), signal.SIGTERM)
    if seed == 1:
        threading.Event().wait()
    if seed == 2:
        raise ValueError("a bug")
    return Outcome(seed, {os.environ["SARDONYX_VERIFY"]})
