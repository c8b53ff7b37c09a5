"""Simulation of a killed process and of a full disk, at any write."""

import errno
import itertools
import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.output_manifest import OutputManifest
from tokencut_rt.io.sinks.atomic import AtomicAppender

_WRITE_METHODS = [
    (OutputManifest, "record_file"),
    (AtomicAppender, "commit"),
    (Path, "replace"),
    (Path, "rename"),
]


@contextmanager
def intercept_writes(callback):
    """Call `callback` with the method's class before each write to an output or to its manifest."""

    def wrap(owner, method):
        def call(*arguments, **keywords):
            callback(owner)
            return method(*arguments, **keywords)

        return call

    with ExitStack() as stack:
        for owner, name in _WRITE_METHODS:
            stack.enter_context(mock.patch.object(owner, name, wrap(owner, getattr(owner, name))))
        yield


def record_killed_states(run, directory):
    """Call `run`, and return copies of `directory` as a kill before each write would leave it."""
    states = []

    def save_state(_):
        states.append(shutil.copytree(directory, f"{directory}-killed-{len(states)}"))

    with intercept_writes(save_state):
        run()
    return list(map(Path, states))


def fill_disk_after(write_count):
    """Return a context in which every write after the first `write_count` fails."""
    counter = itertools.count()

    def raise_if_full(owner):
        if next(counter) >= write_count:
            if owner is Path:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            raise TokenCutError("the disk is full")

    return intercept_writes(raise_if_full)
