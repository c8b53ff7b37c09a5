import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.logits import make_blob_logits, make_disc_logits
from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE
from tokencut_rt.runtime.detector.candidates import detect_objects
from tokencut_rt.runtime.detector.selection import remove_small_regions, select_objects
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.packed_masks import PackedMasks


@given(st.integers(0, 10**6), st.integers(20, 500))
def test_masks_are_disjoint_at_any_resolution(seed, height):
    rng = np.random.default_rng(seed)
    logits = np.array([make_disc_logits(*rng.uniform((0, 0, 1), (28, 20, 8))) for _ in range(12)])
    _, selected = select_objects(np.linspace(1, 0.5, 12), logits, DEFAULT_MIN_CONFIDENCE, 100)
    geometry = Geometry((height, height * 7 // 5), (135, 190), 14)
    assert PackedMasks.from_logits(selected, geometry).to_dense().sum(0).max() == 1


def test_nested_mask_is_selected_only_below_default_confidence():
    scores, logits = (
        np.array([0.9, 0.8, 0.7]),
        np.array(
            [make_disc_logits(8, 8, 6), make_disc_logits(8, 8, 2), make_disc_logits(22, 9, 3)]
        ),
    )
    assert select_objects(scores, logits, DEFAULT_MIN_CONFIDENCE, 100)[0].tolist() == [0.9, 0.7]
    assert select_objects(scores, logits, 0.05, 100)[0].tolist() == [0.9, 0.8, 0.7]
    assert select_objects(scores, logits, DEFAULT_MIN_CONFIDENCE, 1)[0].tolist() == [0.9]
    assert select_objects(scores, logits, 0.95, 100)[1].shape == (0, 20, 28)


def test_small_region_is_removed_and_large_disconnected_region_remains():
    body = np.maximum(make_disc_logits(6, 10, 4), make_disc_logits(16, 10, 3))
    assert np.array_equal(
        remove_small_regions(np.maximum(body, make_disc_logits(26, 2, 0.5))) > 0, body > 0
    )


def test_upsampled_mask_is_smooth_and_accounts_for_padding():
    (mask,) = PackedMasks.from_logits(
        make_disc_logits(13.5, 9.5, 6)[None], Geometry((270, 380), (135, 190), 14)
    ).to_dense()
    rows, columns = np.indices(mask.shape) + 0.5
    assert (mask != (np.hypot(columns - 196, rows - 140) < 84)).sum() < 0.01 * mask.sum()


@given(st.integers(0, 999), st.sampled_from([0, 0.5]), st.sampled_from([1, 3, 100]))
def test_selection_on_crops_matches_selection_on_whole_grid(seed, min_confidence, max_objects):
    scores, logits = np.linspace(1, 0, 12, dtype=np.float32), make_blob_logits(seed)
    outputs = {"scores": scores, "masks": logits, "patch_scores": np.zeros((140, 3), np.float32)}
    actual = detect_objects(
        outputs, Settings(min_confidence=min_confidence, max_objects=max_objects)
    )
    actual = actual.select_objects(actual.logits.areas > 0)
    expected_scores, expected = select_objects(scores, logits, min_confidence, max_objects)
    np.testing.assert_array_equal(actual.confidence, expected_scores)
    np.testing.assert_array_equal(scores[actual.candidate_indices], expected_scores)
    np.testing.assert_array_equal(actual.logits.to_dense().clip(-4), expected.clip(-4))


def test_salience_ranks_main_object_first_and_merges_adjacent_salient_mask():
    logits = np.array([make_disc_logits(*disc) for disc in ((3, 3, 2), (14, 7, 3), (14, 13, 4))])
    patch_scores = np.ones((10, 14, 3), np.float32)
    patch_scores[:, :4, 2] = 0.1
    scores = np.array([0.9, 0.7, 0.7], np.float32)
    outputs = {"scores": scores, "masks": logits, "patch_scores": patch_scores.reshape(-1, 3)}
    ranked = detect_objects(outputs, Settings(rank="salience", max_objects=3))
    assert ranked.candidate_indices.tolist() == [2, 1, 0]
    merged = detect_objects(outputs, Settings(rank="salience", max_objects=1))
    np.testing.assert_array_equal(merged.logits.to_dense()[0] > 0, logits[1:].max(0) > 0)
