"""Fitting the prior and the presence unit of a head."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy.ndimage import binary_dilation

from tests.support.samples import call_cli, get_data_path, load_photo
from tokencut_rt import TokenCut, TokenCutError, fit
from tokencut_rt.runtime.priors.linear import PriorHead
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.training.presence import find_largest_background_box

PHOTO_NAMES = ("astronaut", "chelsea", "coffee", "rocket")


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["unioncut", "found", "found+union"])
def test_fit_writes_head_that_other_backbones_reject(tmp_path, cut, teacher):
    for name in PHOTO_NAMES:
        Image.fromarray(load_photo(name)).save(tmp_path / f"{name}.png")
    head = tmp_path / "head.json"
    process = call_cli("fit", tmp_path, "--out", head, "--teacher", teacher)
    assert process.returncode == 0
    assert "no presence unit" in process.stderr
    stored = json.loads(head.read_text())
    assert (stored["format"], stored["images"], stored["presence"]) == (2, 4, None)
    fitted, shipped = TokenCut(prior=head)(load_photo("coffee")), cut(load_photo("coffee"))
    assert compute_mask_iou(fitted.prior > 0.5, shipped.prior > 0.5) > 0.5
    with pytest.raises(TokenCutError, match="fitted for the backbone dino-s16"):
        TokenCut(prior=head, backbone="dinov2-small")


@pytest.mark.slow
def test_fitted_head_gives_zero_confidence_on_empty_scene(tmp_path):
    fitted = fit(
        get_data_path("data", "unlabelled"), tmp_path / "head.json", max_images=50, size=224
    )
    assert (fitted.image_count, fitted.failure_count) == (50, 0)
    cut = TokenCut(prior=fitted.path, size=224, min_confidence=0)
    assert cut(load_photo("coffee")).confidence[0] > 0.1
    assert cut(load_photo("brick")).confidence[0] == 0


@pytest.mark.slow
def test_fit_rejects_unusable_input_and_preserves_existing_files(tmp_path):
    Image.new("RGB", (64, 64)).save(image := tmp_path / "black.png")
    original_bytes = image.read_bytes()
    with pytest.raises(TokenCutError, match="no object"):
        fit(tmp_path, tmp_path / "head.json")
    with pytest.raises(TokenCutError, match="no presence unit can be fitted"):
        fit([load_photo()], tmp_path / "head.json", presence_only=True)
    assert call_cli("fit", tmp_path, "--out", image).returncode == 2
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


def test_head_reads_format_versions_1_and_2(tmp_path, cut):
    head, path = cut.pipeline.cut_segmenter.prior_head, tmp_path / "head.json"
    path.write_text(head.to_json())
    assert np.array_equal(PriorHead.read(path).units, head.units)
    stored = json.loads(head.to_json())
    path.write_text(json.dumps(stored | {"presence": stored["presence"][:1]}))
    with pytest.raises(TokenCutError, match="not a head"):
        PriorHead.read(path)
    del stored["presence"]
    path.write_text(json.dumps(stored | {"format": 1}))
    assert np.array_equal(PriorHead.read(path).units, head.units[:1])


@given(arrays(bool, (3, 4)))
def test_background_box_excludes_dilated_foreground(blocks):
    foreground = np.kron(blocks, np.ones((4, 4), bool))
    if box := find_largest_background_box(foreground):
        left, top, right, bottom = box
        assert not binary_dilation(foreground)[top:bottom, left:right].any()
        assert 0.4 <= (right - left) / (bottom - top) <= 2.5
    else:
        assert blocks.sum() > 2
