import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.logits import CELLS_HW, make_blob_logits, make_disc_logits
from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.logit_crops import MIN_WINDOW_LOGIT, LogitCrops

seeds = st.integers(0, 999)


@given(seeds, st.lists(st.integers(0, 11), max_size=5))
def test_crops_keep_every_logit_above_window_threshold(seed, indices):
    logits, indices = make_blob_logits(seed), np.array(indices, int)
    for crops in (
        LogitCrops.from_dense(logits, indices),
        LogitCrops.from_dense(logits).select_objects(indices),
    ):
        np.testing.assert_array_equal(
            crops.to_dense().clip(MIN_WINDOW_LOGIT), logits[indices].clip(MIN_WINDOW_LOGIT)
        )


@given(seeds)
def test_measurements_match_dense_masks(seed):
    logits = make_blob_logits(seed)
    crops, masks = LogitCrops.from_dense(logits), logits > 0
    weights = np.random.default_rng(seed).random(CELLS_HW)
    assert crops.boxes.tolist() == [list(compute_bounding_box(mask)) for mask in masks]
    assert crops.areas.tolist() == masks.sum((1, 2)).tolist()
    np.testing.assert_allclose(crops.sum_weights(weights), (masks * weights).sum((1, 2)), 1e-5)
    np.testing.assert_array_equal(
        crops.count_intersections(crops.select_objects(np.arange(5))),
        (masks[:, None] & masks[:5]).sum((2, 3)),
    )


@given(seeds)
def test_patch_mask_has_patches_with_positive_sum_or_else_one_patch(seed):
    logits = make_blob_logits(seed)
    logits = logits[(logits > 0).any((1, 2))]
    detections = GridDetections.from_logits(np.ones(len(logits)), logits, np.zeros((10, 14)))
    all_expected = logits.reshape(-1, 10, 2, 14, 2).sum((2, 4)) >= 0
    for mask, box, expected in zip(detections.masks, detections.boxes, all_expected, strict=True):
        assert np.array_equal(mask, expected) if expected.any() else mask.sum() == 1
        assert tuple(box) == compute_bounding_box(mask)


def test_small_mask_is_stored_in_small_window():
    assert LogitCrops.from_dense(8 * make_disc_logits(9, 9, 1)[None]).values.size == 5 * 5
