"""Timing of calls and of Python subprocesses."""

import os
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

Call = Callable[[], object]


def time_interleaved(calls: dict[str, Call], rounds: int = 5, runs: int = 3) -> dict[str, float]:
    """Return the median milliseconds of each of `calls`, over `rounds` of `runs` each.

    The calls alternate within a round, so that the machine's noise affects them equally.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.25)  # until the previous call's threads have stopped spinning
            call()
            samples[name] += [time_call(call) for _ in range(runs)]
    return {name: round(float(np.median(values)), 3) for name, values in samples.items()}


def time_call(call: Call) -> float:
    """Return the milliseconds of one call."""
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def run_python(*arguments: object, **environment: str) -> str:
    """Run a new Python process with extra `environment` variables, and return its output."""
    command, env = [sys.executable, *map(str, arguments)], os.environ | environment
    return subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout
