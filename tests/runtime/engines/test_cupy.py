"""The `cupy` engine against float32 on the CPU, on the real GPU or the emulated one."""

import os
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.samples import BACKBONE, load_photo
from tests.support.tiny_vit import save_tiny_vit
from tokencut_rt import TokenCutError
from tokencut_rt.kernels.cuda import driver, program
from tokencut_rt.kernels.cuda.vit import search, tilings
from tokencut_rt.kernels.cuda.vit.tilings import AttentionTiling, LinearTiling
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines.cupy import CupyEngine
from tokencut_rt.runtime.engines.device import Gpu
from tokencut_rt.runtime.engines.onnx_runner import open_onnx
from tokencut_rt.runtime.engines.search_cache import BUDGET_VARIABLE, SearchEffort

pytestmark = pytest.mark.slow
WIDTH = 128
CANDIDATES = tilings.LATENCY_CANDIDATES + tilings.THROUGHPUT_CANDIDATES
# These have rows, columns or key splits that are no power of two, or the largest warp tiles.
EMULATED_TILINGS = (
    LinearTiling(96, 192, 48, 32, 3),
    AttentionTiling(48, 16, 3, 3),
    AttentionTiling(128, 32, 1, 3),
)


@pytest.fixture
def gpu(cupy):
    return Gpu(0, driver.list_gpu_names()[0])


def create_random_vit(directory, patch, registers):
    """Create a ViT in which every tensor affects the keys, with peaked attention and a large token mean."""
    random = np.random.default_rng(0)
    shapes = {
        "cls_token": (1, 1, WIDTH),
        "pos_embed": (1, 16, WIDTH),
        "patch_embed.proj.weight": (WIDTH, 3, patch, patch),
        "patch_embed.proj.bias": (WIDTH,),
    }
    if registers:
        shapes["reg_token"] = 1, registers, WIDTH
    layers = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.fc1": (3, 1), "mlp.fc2": (1, 3)}
    for block in range(3):
        for name, (outputs, inputs) in layers.items():
            shapes[f"blocks.{block}.{name}.weight"] = outputs * WIDTH, inputs * WIDTH
            shapes[f"blocks.{block}.{name}.bias"] = (outputs * WIDTH,)
        for name in ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"):
            shapes[f"blocks.{block}.{name}"] = (WIDTH,)
    tensors = {}
    for name, shape in shapes.items():
        inputs = np.prod(shape[1:]) if name.endswith("weight") else 1
        tensors[name] = (random.standard_normal(shape) / np.sqrt(inputs)).astype(np.float32)
    tensors["pos_embed"] += 2
    save_file(tensors, directory / "random.safetensors")
    return open_model(directory / "random.safetensors", heads=2)


def assert_matches_float32(engine, frames):
    model = engine.model
    position = model.position(model.architecture.get_grid_hw(*frames.shape[1:3]))
    expected = open_onnx(model.get_onnx_path(), None)({"frames": frames, "position": position})
    for actual, reference in zip(engine.run(frames).values(), expected, strict=True):
        errors = np.linalg.norm(actual - reference, axis=2) / np.linalg.norm(reference, axis=2)
        assert errors.max() < 0.02


@pytest.fixture
def create_engine(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENCUT_CACHE", str(tmp_path))

    def create_random_engine(patch=16, registers=0):
        model = create_random_vit(tmp_path, patch, registers).with_features((1, 2))
        return CupyEngine(model, "fp16", None, gpu)

    return create_random_engine


def load_frames(batch, size_hw):
    return np.stack(
        [load_photo(name, size_hw) for name in ("astronaut", "coffee", "rocket")[:batch]]
    )


@pytest.mark.parametrize(
    ("patch", "registers", "batch", "size_hw"),
    [(16, 0, 1, (1, 1)), (14, 4, 3, (70, 93)), (8, 0, 1, (56, 72)), (4, 0, 2, (60, 84))],
)
def test_keys_and_features_match_float32(create_engine, patch, registers, batch, size_hw):
    assert_matches_float32(create_engine(patch, registers), load_frames(batch, size_hw))


@pytest.mark.parametrize(
    "tiling",
    [pytest.param(t, marks=() if t in EMULATED_TILINGS else pytest.mark.gpu) for t in CANDIDATES],
    ids=str,
)
def test_each_candidate_tiling_matches_float32(create_engine, cupy, monkeypatch, tiling):
    if not (cupy.__spec__ or tiling in EMULATED_TILINGS or os.environ.get("TOKENCUT_ALL_TILINGS")):
        pytest.skip("emulating every tiling is slow: set TOKENCUT_ALL_TILINGS")
    if not cupy.__spec__:
        sys.modules["tests.support.fake_cupy"].gpu.shared_memory_bytes = 227 << 10  # an H100's
    engine = create_engine(patch=4)
    layer_names = [n for n in tilings.LAYER_NAMES if engine._network.supports_tiling(n, tiling)]
    if not layer_names:
        pytest.skip("the tiling does not fit this GPU's shared memory")
    chosen = tilings.PORTABLE_TILINGS | dict.fromkeys(layer_names, tiling)
    monkeypatch.setattr(tilings, "PORTABLE_TILINGS", chosen)
    assert_matches_float32(engine, load_frames(2, (60, 72)))


@pytest.mark.gpu
def test_turing_instructions_match_float32(create_engine, cupy, monkeypatch):
    if not cupy.__spec__:
        pytest.skip("the emulator replaces these instructions")
    monkeypatch.setattr(program, "OPTIONS", (*program.OPTIONS, "-DTURING_INSTRUCTIONS"))
    assert_matches_float32(create_engine(patch=4), load_frames(2, (60, 72)))


def test_search_caches_the_fastest_tilings_that_fit(create_engine, emulated_gpu, monkeypatch):
    emulated_gpu.shared_memory_bytes = 64 << 10
    fits, too_large = LinearTiling(128, 96, 32, 32, 2), LinearTiling(128, 128, 64, 32, 3)
    monkeypatch.setattr(search, "LATENCY_CANDIDATES", (too_large, fits))
    monkeypatch.setattr(search, "THROUGHPUT_CANDIDATES", ())
    timed = []

    def time_layer(vit, name, tiling, workspace, real_time_layer=search._time_layer):
        assert real_time_layer(vit, name, tiling, workspace) > 0
        timed.append(tiling)
        return 1.0 if tiling == fits else 2.0

    monkeypatch.setattr(search, "_time_layer", time_layer)
    monkeypatch.delenv(BUDGET_VARIABLE)
    create_engine().tune_kernels(1, (32, 48), SearchEffort.EXPORT)
    assert set(timed) == {fits, *tilings.PORTABLE_TILINGS.values()}

    timed.clear()
    engine = create_engine()
    assert_matches_float32(engine, load_frames(1, (32, 48)))
    engine.tune_kernels(1, (32, 48), SearchEffort.WARMUP)
    assert not timed
    (description,) = engine.describe_kernels()
    assert "qkv (128, 96, 32, 32, 2) 1 us" in description
    assert "projection (64, 128, 32, 32, 2) 2 us" in description  # 96 does not divide its width


def test_pretrained_weights_match_float32(gpu, cupy):
    size_hw = (480, 640) if cupy.__spec__ else (64, 96)
    assert_matches_float32(
        CupyEngine(open_model(BACKBONE), "fp16", None, gpu), load_frames(1, size_hw)
    )


def test_unsupported_head_dim_is_rejected(gpu, tmp_path):
    with pytest.raises(TokenCutError, match="head_dim=64"):
        CupyEngine(open_model(save_tiny_vit(tmp_path)), "fp16", None, gpu)
