import numpy as np
import pytest

from tokencut_rt.evaluation.metrics import (
    compute_f_measure_curve,
    compute_overlap,
    find_thin_pixels,
)


def test_f_measure_curve_matches_definition():
    rng = np.random.default_rng(0)
    levels, ground_truth = rng.integers(0, 256, 999), rng.random(999) < 0.4
    predicted = levels >= 100
    precision, recall = ground_truth[predicted].mean(), predicted[ground_truth].mean()
    assert compute_f_measure_curve(levels / 255, ground_truth)[155] == pytest.approx(
        1.3 * precision * recall / (0.3 * precision + recall)
    )


def test_overlap_matching_is_optimal_where_greedy_is_not():
    predicted = np.array([[1] * 9 + [2] * 4])
    ground_truth = np.array([[1] * 5 + [2] * 4 + [1] * 4])
    assert compute_overlap(predicted, ground_truth).matches == {1: 2, 2: 1}


def test_overlap_matches_definition():
    labels = np.array([[0, 0, 7, 7, 7, 7, 300, 300, 9, 0]])
    merged, empty = np.array([[0, 0, 1, 1, 1, 1, 1, 1, 0, 2]]), np.zeros_like(labels)
    assert compute_overlap(merged, labels) == (2 * 4 / (7 + 7), 1, 3, {1: 7})
    assert compute_overlap(merged, labels, valid=labels < 8) == (2 * 4 / (5 + 4), 1, 1, {1: 7})
    perfect = compute_overlap(labels, labels)
    assert perfect.f_measure == perfect.accurate_fraction == 1
    assert compute_overlap(empty, labels).f_measure == compute_overlap(labels, empty).f_measure == 0
    assert compute_overlap(empty, empty).f_measure == 1


@pytest.mark.parametrize(("width", "is_thin"), [(1, True), (12, True), (13, False)])
def test_thin_pixels_are_those_of_objects_narrower_than_the_disc(width, is_thin):
    labels = np.zeros((40, 60), np.int32)
    labels[:, 10 : 10 + width], labels[:, 10 + width : 50] = 300, 2
    np.testing.assert_array_equal(find_thin_pixels(labels), (labels == 300) & is_thin)
    np.testing.assert_array_equal(find_thin_pixels(labels == 300), (labels == 300) & is_thin)
