from dataclasses import replace
from functools import cache

import pytest

from tests.support.samples import BACKBONE
from tokencut_rt import TokenCut


@cache
def _open_memoising_cut(preset, **settings):
    if preset == "default":
        settings["backbone"] = BACKBONE
    cut = TokenCut(preset, precision="fp32", device="cpu", **{"size": 196} | settings)
    run, outputs = cut.engine.run, {}

    def run_once(frames):
        key = frames.shape, frames.tobytes()
        if key not in outputs:
            outputs[key] = run(frames)
        return outputs[key]

    cut.engine.run = run_once
    return cut


@pytest.fixture
def open_cut():
    """Return a factory of shared CPU `TokenCut`s that run the engine once for each input.

    Settings that can change after construction are restored after the test.
    """
    opened = []

    def open_shared_cut(preset, refine=None, **settings):
        cut = _open_memoising_cut(preset, **settings)
        opened.append((cut, cut.settings))
        cut.settings = replace(cut.settings, refine=refine)
        cut.configure()
        return cut

    yield open_shared_cut
    for cut, settings in reversed(opened):
        cut.settings = settings
        cut.configure()
