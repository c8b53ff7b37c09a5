"""Shared test inputs, and helpers that run the CLI."""

import contextlib
import gc
import io
import json
import logging
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import skimage.data

from tokencut_rt.io.sources.images import to_frame

ROOT = Path(__file__).parents[2]
BACKBONE = os.environ.get("TOKENCUT_WEIGHTS", "dino-s16")


def get_data_path(*parts):
    """Return a path in the external evaluation data, or skip the test if it is missing."""
    if not os.environ.get("TOKENCUT_DATA"):
        pytest.skip("TOKENCUT_DATA is not set to the directory that contains data/ and golden/")
    path = Path(os.environ["TOKENCUT_DATA"], *parts).resolve()
    if not path.exists():
        pytest.skip(f"{path} does not exist")
    return path


def load_golden_answers(name, every=1):
    """Return (image path, the authors' answer) for each image that is available."""
    answers = json.loads(get_data_path("golden", f"{name}.json").read_text())
    pairs = [(get_data_path("data") / key, answer) for key, answer in answers.items()]
    available = [pair for pair in pairs if pair[0].exists()]
    return available[::every] if len(available) == len(pairs) else available


def unpack_mask(text, grid_hw):
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8), count=np.prod(grid_hw))
    return bits.reshape(grid_hw).astype(bool)


@cache
def load_photo(name="astronaut", size_hw=(240, 240)):
    source = (
        skimage.data.stereo_motorcycle()[0]
        if name == "motorcycle"
        else getattr(skimage.data, name)()
    )
    pixels = to_frame(source).to_rgb(size_hw)
    pixels.flags.writeable = False
    return pixels


def make_clustered_keys(nodes, seed=0, clusters=3, noise=1.0, channels=48):
    """Return keys in unequal runs around a few centres. With low `noise` they form disjoint cliques."""
    random = np.random.default_rng(seed)
    labels = np.sort(
        random.choice(clusters, nodes, p=np.arange(1, clusters + 1) / sum(range(clusters + 1)))
    )
    offsets = random.standard_normal((nodes, channels)) * noise / channels**0.5
    return (np.eye(channels)[labels] + offsets).astype(np.float32)


def unpack_bit_matrix(bits):
    return np.unpackbits(bits.T.copy().view(np.uint8), axis=1, bitorder="little")[
        :, : bits.shape[1]
    ]


def run_cli(*arguments, **options):
    """Run `tokencut` in a subprocess. Prefer `call_cli` unless the test depends on process state."""
    command = [sys.executable, "-m", "tokencut_rt", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in process.stderr, process.stderr
    return process


def call_cli(*arguments, env=None, cwd=None):
    """Run `tokencut` in this process, with the same result as `run_cli`. `env` replaces the environment.

    The output of C libraries and child processes is not captured.
    """
    from tokencut_rt.cli import main

    command = ["tokencut", *map(str, arguments)]
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    log = logging.getLogger("tokencut_rt")
    exit_code = 0
    with contextlib.ExitStack() as stack:
        # `main` changes process-wide state, which must be restored for the next test.
        stack.callback(gc.unfreeze)
        stack.callback(gc.set_threshold, *gc.get_threshold())
        stack.callback(log.setLevel, log.level)
        stack.callback(os.chdir, Path.cwd())
        stack.enter_context(mock.patch.multiple(log, handlers=[], propagate=log.propagate))
        stack.enter_context(mock.patch.dict(os.environ, env or {}, clear=env is not None))
        stack.enter_context(mock.patch.multiple(sys, argv=command, stdout=stdout, stderr=stderr))
        os.chdir(cwd or ".")
        try:
            main()
        except SystemExit as system_exit:
            exit_code = system_exit.code or 0
    outputs = (stream.buffer.getvalue().decode() for stream in (stdout, stderr))
    process = subprocess.CompletedProcess(command, exit_code, *outputs)
    assert "Traceback" not in process.stderr, process.stderr
    return process
