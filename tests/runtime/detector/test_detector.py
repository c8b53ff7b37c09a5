import json
import pickle

import numpy as np
import pytest
import skimage.data
from PIL import Image
from safetensors.numpy import save_file

from tests.support.samples import load_photo
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.models.detector import SHIPPED_DETECTOR_PATH, Detector
from tokencut_rt.runtime.engines.validation import create_probe_frame
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

DISC_CENTRES = [(60, 70), (128, 70), (215, 150)]  # the first two touch


def render_discs():
    """Return an image of three shaded discs on a textured background, and their masks."""
    rows, columns = np.indices((210, 280))
    image = (skimage.data.gravel()[:210, :280, None] // 8 + [150, 140, 120]).astype(np.uint8)
    masks = [np.hypot(columns - x, rows - y) < 35 for x, y in DISC_CENTRES]
    for mask, (x, y), colour in zip(
        masks, DISC_CENTRES, ((230, 40, 30), (220, 60, 30), (40, 170, 40)), strict=True
    ):
        shading = 1 - np.hypot(columns - x + 12, rows - y + 12)[mask, None] / 80
        image[mask] = shading * colour
    return image, masks


@pytest.fixture(scope="module")
def detector_cut():
    return TokenCut("objects", precision="fp32", device="cpu")


@pytest.fixture
def engine_calls(detector_cut, monkeypatch):
    """Return a list that gains one item for each backbone pass."""
    calls, run = [], detector_cut.engine.run
    monkeypatch.setattr(detector_cut.engine, "run", lambda frames: calls.append(1) or run(frames))
    return calls


def test_touching_similar_objects_get_separate_masks(detector_cut):
    image, expected_masks = render_discs()
    detections = detector_cut(image)
    assert len(detections) == 3
    assert all(
        max(compute_mask_iou(mask, expected) for mask in detections.masks) > 0.85
        for expected in expected_masks
    )
    assert detections.masks.sum(0).max() == 1
    assert detections.confidence.tolist() == sorted(detections.confidence, reverse=True)
    for (left, top, right, bottom), mask in zip(detections.xyxy, detections.masks, strict=True):
        rows, columns = np.nonzero(mask)
        assert (left, top, right - 1, bottom - 1) == (
            min(columns),
            min(rows),
            max(columns),
            max(rows),
        )


@pytest.mark.parametrize("name", ["brick", "grass", "gravel", "black", "one pixel"])
def test_empty_scene_has_no_detections(detector_cut, name):
    blank_images = {
        "black": np.zeros((224, 224), np.uint8),
        "one pixel": np.full((1, 1), 200, np.uint8),
    }
    detections = detector_cut(
        blank_images[name] if name in blank_images else load_photo(name, (224, 224))
    )
    assert len(detections) == 0
    assert not detections.labels.any()


def test_prompts_select_objects_in_order_with_one_backbone_pass(detector_cut, engine_calls):
    image, expected_masks = render_discs()
    detector_cut(image)
    boxes = [(x - 38, y - 38, x + 38, y + 38) for x, y in DISC_CENTRES]
    for prompts in (
        {"point": DISC_CENTRES},
        {"box": boxes},
        {"mask": np.roll(expected_masks, 6, 2)},
    ):
        detections = detector_cut(image.copy(), **prompts)
        assert min(map(compute_mask_iou, detections.masks, expected_masks)) > 0.8
        assert len(detections) == 3
    assert len(detector_cut(image, point=DISC_CENTRES[2])) == 1
    assert len(engine_calls) == 1


def test_modified_image_is_encoded_again(detector_cut, engine_calls, tmp_path):
    image = render_discs()[0] // 2
    detector_cut(image, point=(9, 9))
    image[:] = image[:, ::-1]
    assert detector_cut(image, point=(64, 150)).xyxy[0, 2] < 110
    for variant in (image, image[:, ::-1]):
        Image.fromarray(variant).save(tmp_path / "a.png")
        detector_cut(tmp_path / "a.png", point=(9, 9))
        assert detector_cut(tmp_path / "a.png", point=(9, 9)).plot().shape == image.shape
    assert len(engine_calls) == 4


def test_ignored_object_is_not_detected(detector_cut):
    image, expected_masks = render_discs()
    detector_cut.configure(ignore=(170, 105, 260, 195))
    try:
        detections = detector_cut(image)
    finally:
        detector_cut.configure(ignore=None)
    assert len(detections) == 2
    assert not (detections.mask & expected_masks[2]).any()


@pytest.mark.slow
def test_best_preset_returns_one_refined_object():
    with TokenCut("best", size=224) as best_cut:
        detections = best_cut(load_photo("chelsea", (150, 224)))
        assert len(detections) == 1
        assert detections.mask[80, 100]
        assert "refine" in detections.timings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "precision"), [("torch", "fp32"), ("onnxruntime", "fp32"), ("onnxruntime", "fp16")]
)
def test_engines_produce_matching_detections(detector_cut, engine, precision):
    pytest.importorskip({"torch": "timm"}.get(engine, engine))
    other_cut = TokenCut("objects", engine, precision, device="cpu")
    for image in (render_discs()[0], create_probe_frame()[0]):
        expected, actual = detector_cut(image), other_cut(image)
        np.testing.assert_allclose(actual.confidence, expected.confidence, atol=0.02)
        assert compute_mask_iou(expected.mask, actual.mask) > 0.99
    if precision == "fp32":
        size_hw = 300, 430  # more patches than seeds, so that seed selection is exercised
        frames = np.stack([load_photo("coins", size_hw), load_photo("motorcycle", size_hw)])
        for batch in (frames, frames[:1]):
            expected, actual = detector_cut.engine.run(batch), other_cut.engine.run(batch)
            shapes = detector_cut.model.output_shapes(len(batch), size_hw)
            assert {name: array.shape for name, array in actual.items()} == shapes
            for name in ("kernels", "mask_features", "patch_scores", "scores"):
                np.testing.assert_allclose(actual[name], expected[name], 1e-2, 1e-2)


@pytest.mark.slow
def test_pickle_stores_only_settings():
    with TokenCut("objects", size=140, roi=(0, 0, 170, 130)) as cut:
        pickled = pickle.dumps(cut)
        assert len(pickled) < 2000
        assert (
            pickle.loads(pickled)(render_discs()[0]).xyxy.tolist()
            == cut(render_discs()[0]).xyxy.tolist()
        )


def test_shipped_detector_is_small_and_records_backbone():
    assert SHIPPED_DETECTOR_PATH.stat().st_size < 10e6
    assert Detector.from_file(None).backbone == "dinov2-small-reg"


def test_invalid_detector_file_error_states_cause(tmp_path):
    (tmp_path / "truncated").write_bytes(SHIPPED_DETECTOR_PATH.read_bytes()[:5000])
    save_file({"a": np.zeros(1)}, tmp_path / "other")
    save_file({"a": np.zeros(1)}, tmp_path / "newer", {"detector": json.dumps({"format": 2})})
    messages = {
        "truncated": "damaged",
        "other": "not a detector",
        "newer": "newer",
        "missing": "cannot read",
    }
    for name, message in messages.items():
        with pytest.raises(TokenCutError, match=message):
            TokenCut(detector=tmp_path / name)


@pytest.mark.parametrize(
    "keywords", [{"backbone": "dino-s16"}, {"tau": 0.2}, {"prior": "unioncut"}]
)
def test_best_preset_rejects_cut_settings(keywords):
    with pytest.raises(TokenCutError, match=r"is a setting of the cut|reads the backbone"):
        TokenCut("best", **keywords)
