import numpy as np
import pytest

from tokencut_rt.runtime.detector.tiles import (
    compute_tile_boxes,
    map_view_objects,
    merge_view_objects,
)
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections

SIZE_HW, TILE_SIZE = (150, 200), 64
GEOMETRY = Geometry(SIZE_HW, SIZE_HW, 10)


def draw_ellipse(x, y, x_radius, y_radius):
    rows, columns = np.indices(SIZE_HW)
    return np.hypot((columns - x) / x_radius, (rows - y) / y_radius) <= 1


def detect_in_views(masks, views, confidence=0.8):
    """Return the objects of an ideal detector, whose patches are single pixels."""
    objects = []
    for left, top, right, bottom in views:
        crops = [mask[top:bottom, left:right] for mask in masks]
        size_hw = crops[0].shape
        pairs = [(crop, confidence) for crop in crops if crop.any()]
        detections = GridDetections.from_objects(pairs, np.zeros(size_hw), None)
        view = left, top, right, bottom
        objects += map_view_objects(detections, Geometry(size_hw, size_hw, 1), view, SIZE_HW)
    return objects


@pytest.mark.parametrize("seed", range(20))
def test_tiles_have_one_size_and_cover_the_image_with_overlap(seed):
    height, width, tile_size = np.random.default_rng(seed).integers(64, [300, 2000, 300]).tolist()
    boxes = np.array(compute_tile_boxes((height, width + 300), tile_size))
    for axis, length in enumerate((width + 300, height)):
        side, starts = min(tile_size, length), np.unique(boxes[:, axis])
        assert (boxes[:, axis + 2] - boxes[:, axis] == side).all()
        assert (starts[0], starts[-1] + side) == (0, length)
        assert (np.diff(starts) <= 0.8 * side + 1).all()
    assert not compute_tile_boxes((tile_size, 10), tile_size)


@pytest.mark.parametrize("is_disjoint", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_object_across_seams_is_reported_once_and_whole(seed, is_disjoint):
    mask = draw_ellipse(*np.random.default_rng(seed).uniform([0, 0, 3, 3], [200, 150, 70, 50]))
    objects = detect_in_views([mask], compute_tile_boxes(SIZE_HW, TILE_SIZE))
    (merged,) = merge_view_objects(objects, GEOMETRY, is_disjoint)
    np.testing.assert_array_equal(merged.mask.to_dense()[0], mask)


def test_touching_objects_stay_separate_and_the_whole_view_adds_no_duplicate():
    masks = [draw_ellipse(100, 40, 60, 15), draw_ellipse(100, 71, 60, 15)]
    views = [(0, 0, 200, 150), *compute_tile_boxes(SIZE_HW, TILE_SIZE)]
    merged = merge_view_objects(detect_in_views(masks, views), GEOMETRY, True)
    np.testing.assert_array_equal([item.mask.to_dense()[0] for item in merged], masks)


def test_fragment_that_no_tile_continues_is_dropped():
    objects = detect_in_views([draw_ellipse(60, 30, 30, 10)], [(0, 0, 64, 64)])
    assert len(objects) == 1
    assert merge_view_objects(objects, GEOMETRY, True) == []


@pytest.mark.parametrize(("radius", "object_count"), [(4, 2), (12, 1)])
def test_larger_object_suppresses_only_parts_that_the_whole_view_resolves(radius, object_count):
    tray = detect_in_views([draw_ellipse(60, 50, 55, 45)], [(0, 0, 200, 150)], confidence=0.9)
    part = detect_in_views([draw_ellipse(45, 45, radius, radius)], [(0, 0, 64, 64)])
    merged = merge_view_objects(tray + part, GEOMETRY, True)
    assert [item.confidence for item in merged] == pytest.approx([0.9, 0.8][:object_count])
    assert sum(item.area for item in merged) == tray[0].area
