"""Fixtures for a GPU: the real one if there is one, and otherwise an emulated one."""

import os
import shutil
from importlib.util import find_spec

import pytest

from tests.support.samples import BACKBONE
from tokencut_rt import TokenCut
from tokencut_rt.host import get_cache_directory
from tokencut_rt.kernels.cuda import driver


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Replace CuPy and the CUDA driver with the emulator, and return its state."""
    if not shutil.which("g++"):
        pytest.skip("emulating the GPU needs g++")
    from tests.support import fake_cupy

    return fake_cupy.install_emulator(monkeypatch)


@pytest.fixture
def cupy(request):
    """Return CuPy on the real GPU if there is one, and otherwise on the emulated one."""
    if "emulated_gpu" in request.fixturenames or not (
        driver.list_gpu_names() and find_spec("cupy")
    ):
        request.getfixturevalue("emulated_gpu")
    import cupy

    return cupy


@pytest.fixture(scope="session")
def emulated_cache(tmp_path_factory):
    """Return a directory of links to the cache's entries, to keep fake plans out of the cache."""
    directory = tmp_path_factory.mktemp("emulated-cache")
    for entry in get_cache_directory().glob("*-*-*.*"):
        (directory / entry.name).symlink_to(entry)
    return directory


@pytest.fixture
def create_gpu_cut(request, cupy, monkeypatch):
    """Return a `TokenCut` factory for that GPU. The emulator supports TensorRT, CuPy and PyTorch."""
    is_real = cupy.__spec__ is not None
    engine = "auto" if is_real else "tensorrt"
    defaults = {"engine": engine, "precision": "fp32", "device": 0}
    if not is_real:
        from tests.support import fake_tensorrt

        monkeypatch.setenv("TOKENCUT_CACHE", str(request.getfixturevalue("emulated_cache")))
        fake_tensorrt.install_emulator(monkeypatch, "11")

    def create_cut(preset="default", **keywords):
        if keywords.get("engine") in ("torch", "cupy") and not is_real:
            pytest.importorskip("timm")
            from tests.support import fake_torch_cuda

            fake_torch_cuda.install_emulator(monkeypatch)
        if preset in ("default", "paper", "fast"):
            keywords.setdefault("backbone", BACKBONE)
        elif os.environ.get("TOKENCUT_DETECTOR_WEIGHTS"):
            keywords.setdefault("backbone", os.environ["TOKENCUT_DETECTOR_WEIGHTS"])
        elif os.environ.get("HF_HUB_OFFLINE"):
            pytest.skip("the detector's backbone is not available offline")
        return TokenCut(preset, **defaults | keywords)

    return create_cut
