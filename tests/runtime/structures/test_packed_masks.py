from dataclasses import replace

import numpy as np
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

from tests.support.logits import make_blob_logits
from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.packed_masks import PackedMasks, compute_pixel_boxes
from tokencut_rt.runtime.structures.region import Crop
from tokencut_rt.runtime.structures.resampling import resize_bilinear

seeds = st.integers(0, 999)


def resize_with_scipy(values, size_hw):
    zoom = np.divide(size_hw, values.shape)
    return scipy.ndimage.zoom(values * 1.0, zoom, order=1, mode="nearest", grid_mode=True)


@given(seeds, st.integers(1, 60), st.integers(1, 60))
def test_resize_bilinear_matches_scipy(seed, height, width):
    values = np.random.default_rng(seed).random((12, 17))
    expected = resize_with_scipy(values, (height, width))
    np.testing.assert_allclose(resize_bilinear(values, (height, width)), expected, atol=1e-5)


@given(seeds, st.integers(30, 200), st.integers(41, 200))
def test_upsampled_mask_is_thresholded_bilinear_resize(seed, height, width):
    mask = np.pad(np.random.default_rng(seed).random((25, 33)) < 0.6, ((0, 5), (7, 0)))
    expected = resize_with_scipy(mask, (height, width))
    (actual,) = PackedMasks.from_masks([mask], mask, (height, width)).to_dense()
    assert ((actual == (expected > 0.5)) | (abs(expected - 0.5) < 1e-5)).all()


@given(seeds, st.booleans())
def test_clip_to_crop_keeps_only_allowed_pixels(seed, all_allowed):
    rng = np.random.default_rng(seed)
    masks = rng.random((20, 24, 30)) < np.geomspace(1e-3, 0.5, 20)[:, None, None]
    allowed = None if all_allowed else rng.random((8, 10)) < 0.7
    crop, window = Crop((9, 7, 19, 15), (24, 30), allowed), np.s_[:, 7:15, 9:19]
    expected = np.zeros_like(masks)
    expected[window] = masks[window] & (all_allowed or allowed)
    in_image = PackedMasks.from_masks(masks, None, (24, 30)).clip_to_crop(crop)
    in_crop = PackedMasks.from_masks(masks[window], None, (8, 10)).clip_to_crop(crop, origin=(9, 7))
    for actual in (in_image, in_crop):
        np.testing.assert_array_equal(actual.to_dense(), expected)
        np.testing.assert_array_equal(actual.is_nonempty, expected.any((1, 2)))


@given(seeds, st.integers(1, 300), st.integers(1, 300))
def test_logits_give_thresholded_bilinear_masks_and_their_boxes(seed, height, width):
    logits, geometry = make_blob_logits(seed), Geometry((height, width), (135, 190), 14)
    extent_hw = geometry.get_extent_in_cells(logits.shape[1:])
    expected = np.array([resize_bilinear(mask, (height, width), extent_hw) for mask in logits])
    crops = LogitCrops.from_dense(logits)
    packed = PackedMasks.from_logits(crops, geometry)
    masks = packed.to_dense()
    assert ((masks == (expected > 0)) | (abs(expected) < 1e-4)).all()
    assert packed.xyxy.tolist() == [list(compute_bounding_box(mask)) for mask in masks]
    assert packed.areas.tolist() == masks.sum((1, 2)).tolist()
    np.testing.assert_array_equal(compute_pixel_boxes(crops, geometry), packed.xyxy)

    in_image = replace(
        geometry, source_hw=(height + 9, width + 7), crop=(3, 5, width + 3, height + 5)
    )
    translated = PackedMasks.from_logits(crops, in_image)
    np.testing.assert_array_equal(translated.to_dense(), np.pad(masks, ((0, 0), (5, 4), (3, 4))))
    np.testing.assert_array_equal(compute_pixel_boxes(crops, in_image), translated.xyxy)


@given(seeds)
def test_arbitrary_float_logits_give_runs_inside_image(seed):
    rng = np.random.default_rng(seed)
    logits = rng.integers(0, 2**32, (3, 6, 8), np.uint32).view(np.float32)
    logits[rng.random(logits.shape) < 0.3] = rng.choice([np.nan, np.inf, -np.inf, 0])
    geometry = Geometry((37, 50), (42, 56), 14)
    y, start, end = PackedMasks.from_logits(logits, geometry).runs.T
    assert ((y >= 0) & (y < 37) & (start >= 0) & (start < end) & (end <= 50)).all()
    boxes = compute_pixel_boxes(LogitCrops.from_dense(logits), geometry)
    assert ((boxes >= 0) & (boxes <= (50, 37, 50, 37))).all()


@given(seeds, st.integers(1, 90), st.integers(1, 90))
def test_patch_masks_cover_every_pixel_that_they_overlap(seed, height, width):
    masks = np.random.default_rng(seed).random((3, 5, 13)) < 0.4
    geometry = Geometry((height + 4, width + 2), (70, 200), 16, (2, 1, width + 2, height + 1))
    packed, expected = (
        PackedMasks.from_patches(masks, geometry),
        geometry.map_cells_to_pixels(masks),
    )
    np.testing.assert_array_equal(packed.to_dense(), expected)
    assert packed.areas.tolist() == expected.sum((1, 2)).tolist()


@given(seeds, st.lists(st.integers(0, 4), max_size=6))
def test_selected_masks_are_painted_with_first_on_top(seed, indices):
    masks = np.random.default_rng(seed).random((5, 9, 40)) < np.linspace(0, 1, 5)[:, None, None]
    packed = PackedMasks.from_masks(masks, None, (9, 40)).select_objects(np.array(indices, int))
    expected = np.zeros((9, 40), np.int32)
    for row, index in reversed(list(enumerate(indices))):
        expected[masks[index]] = row + 1
        left, top, right, bottom = packed.xyxy[row]
        np.testing.assert_array_equal(packed.unpack_crop(row), masks[index, top:bottom, left:right])
    labels = packed.paint_values(range(1, len(indices) + 1), np.int32)
    np.testing.assert_array_equal(labels, expected)
