from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.labelling.helpers import write_image
from tokencut_rt import TokenCut
from tokencut_rt.labelling import run


@pytest.fixture(scope="package")
def tiny_cut():
    with TokenCut(size=128) as cut:
        yield cut


@pytest.fixture
def engine_keywords(tiny_cut, monkeypatch):
    """Record the keywords of each `TokenCut` that a run creates, and substitute `tiny_cut` for speed."""
    recorded = []

    def create_cut(**keywords):
        recorded.append(keywords)
        return closing(
            SimpleNamespace(map=tiny_cut.map, engine=tiny_cut.engine, close=lambda: None)
        )

    monkeypatch.setattr(run, "TokenCut", create_cut)
    return recorded


@pytest.fixture
def image_directory(tmp_path):
    for index, name in enumerate("abc"):
        write_image(tmp_path / f"source/{name}.png", 9 * index)
    return tmp_path / "source"
