import os
from functools import cache

import pytest
from hypothesis import settings

from tests.support.gpu_fixtures import create_gpu_cut, cupy, emulated_cache, emulated_gpu  # noqa: F401
from tests.support.samples import BACKBONE
from tokencut_rt import TokenCut
from tokencut_rt.host import get_cache_directory
from tokencut_rt.runtime.engines.search_cache import BUDGET_VARIABLE

# Tests must not depend on timings, so `auto` takes the engines in order, in subprocesses too.
os.environ[BUDGET_VARIABLE] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With TOKENCUT_STRICT, as in CI, only a test that needs a GPU may skip."""
    report = yield
    if report.skipped and os.environ.get("TOKENCUT_STRICT") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = (
            "failed",
            f"TOKENCUT_STRICT forbids this skip: {report.longrepr}",
        )
    return report


@cache
def _get_cpu_cut(preset):
    return TokenCut(preset, precision="fp32", device="cpu", backbone=BACKBONE)


@pytest.fixture
def cut():
    return _get_cpu_cut("default")


@pytest.fixture
def paper_cut():
    return _get_cpu_cut("paper")


@pytest.fixture(scope="session")
def small_cut():
    """A CPU `TokenCut` with a small input size, for tests that do not measure accuracy."""
    return TokenCut(size=224, device="cpu", backbone=BACKBONE)


@pytest.fixture
def isolated_cache(paper_cut, tmp_path, monkeypatch):
    """A temporary cache directory that contains only the entries for float32 CPU inference."""
    directory = tmp_path / "cache"
    directory.mkdir()
    for entry in {paper_cut.model.get_onnx_path(), *paper_cut.model.cache.used_entries}:
        if entry.parent == get_cache_directory():
            (directory / entry.name).symlink_to(entry)
    monkeypatch.setenv("TOKENCUT_CACHE", str(directory))
    return directory
