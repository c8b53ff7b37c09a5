"""The `numba` engine against float32, with this CPU's microkernel."""

import numba
import numpy as np
import pytest

from tests.support.samples import load_photo
from tests.support.tiny_vit import save_tiny_vit
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.kernels.cpu.vit import microkernels
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines import numba as numba_engine
from tokencut_rt.runtime.engines.openvino import OpenVinoEngine
from tokencut_rt.runtime.engines.validation import compare_outputs
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def int8():
    return TokenCut(engine="numba", threads=3)


@pytest.mark.parametrize("size_hw", [(1, 1), (16, 496), (16, 512), (75, 131), (200, 232)])
def test_keys_match_float32(cut, int8, size_hw):
    frames = np.stack([load_photo("coffee", size_hw), load_photo("rocket", size_hw)])
    error = compare_outputs("numba", "int8", int8.engine.run(frames), cut.engine.run(frames))
    # A single patch has no variance across patches, so its error is relative to a smaller norm.
    assert error < (0.15 if size_hw == (1, 1) else 0.1)


def test_keys_are_independent_of_thread_count_and_previous_frames(int8):
    frame = load_photo("coffee", (120, 200))[None]
    expected = TokenCut(engine="numba", threads=1).engine.compute_keys(frame)
    for _ in range(5):
        int8.engine.compute_keys(load_photo("rocket", (144, 208))[None])  # fills the padding lanes
        assert (int8.engine.compute_keys(frame) == expected).all()


def test_detector_masks_match_float32():
    image = load_photo("coins", (240, 320))
    expected, actual = (
        TokenCut("objects", device="cpu", **settings)(image)
        for settings in ({"precision": "fp32"}, {"engine": "numba"})
    )
    assert len(expected) > 10
    overlaps = [
        max(compute_mask_iou(mask, other) for other in actual.masks) for mask in expected.masks
    ]
    assert np.median(overlaps) > 0.9


def test_custom_backbone_needs_no_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENCUT_CACHE", str(tmp_path / "cache"))
    model, frames = open_model(save_tiny_vit(tmp_path)).with_features((1,)), load_photo()[None]
    outputs = numba_engine.NumbaEngine(model, "int8", 2).run(frames)
    expected = OpenVinoEngine(model, "fp32", 1).run(frames)
    assert compare_outputs("numba", "int8", outputs, expected) < 0.05


@pytest.mark.parametrize(
    ("preset", "features", "expected"),
    [
        ("fast", "+avx2,+fma", True),
        ("fast", "+sse2,-avx2", False),
        ("default", "+avx2,+fma", False),
    ],
)
def test_auto_candidate_requires_int8_preset_and_microkernel(
    preset, features, expected, monkeypatch
):
    monkeypatch.setattr(numba.config, "CPU_FEATURES", features)
    monkeypatch.setattr(
        microkernels, "select_microkernel", microkernels.select_microkernel.__wrapped__
    )
    assert numba_engine.NumbaEngine.is_auto_candidate(Settings.from_preset(preset)) == expected


def test_unsupported_precision_and_backbone_are_rejected():
    with pytest.raises(TokenCutError, match="precision must be int8"):
        TokenCut("paper", engine="numba")
    with pytest.raises(TokenCutError, match="single backbone"):
        TokenCut(engine="numba", backbone="dino-s16+dinov2-small")
