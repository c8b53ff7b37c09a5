import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from tokencut_rt.io.coco_annotations import decode_segmentation
from tokencut_rt.labelling.polygons import MAX_VERTICES, extract_polygons, merge_polygons
from tokencut_rt.runtime.structures.boxes import compute_mask_iou


def rasterise_polygons(polygons, shape):
    return decode_segmentation([polygon.ravel().tolist() for polygon in polygons], shape)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 300), (2, 400), (5, 7), (100, 400)])
def test_rectangle_converts_exactly(height, width):
    mask = np.zeros((100, 400), bool)
    mask[-height:, :width] = True
    (polygon,) = extract_polygons(mask)
    assert len(polygon) == 4
    assert (rasterise_polygons([polygon], mask.shape) == mask).all()


def test_merged_polygon_preserves_holes_and_components():
    y, x = np.mgrid[:200, :300]
    mask = (abs(np.hypot(x - 100, y - 100) - 60) < 25) | (np.hypot(x - 250, y - 50) < 30)
    polygons = extract_polygons(mask)
    assert len(polygons) == 2
    assert compute_mask_iou(rasterise_polygons([merge_polygons(polygons)], mask.shape), mask) > 0.95


def test_random_masks_give_bounded_vertices_inside_image():
    rng = np.random.default_rng(0)
    assert extract_polygons(np.zeros((9, 9), bool)) == []
    for sigma in (0, 1, 2, 4, 8, 16, 30) * 3:
        field = gaussian_filter(rng.standard_normal((120, 160)), sigma)
        mask = field > np.quantile(field, rng.uniform(0.1, 0.99))
        polygons = extract_polygons(mask)
        points = merge_polygons(polygons)
        assert min(map(len, polygons)) >= 3
        assert len(points) <= MAX_VERTICES
        assert ((points >= 0) & (points <= (160, 120))).all()
        if sigma >= 16:
            assert compute_mask_iou(rasterise_polygons(polygons, mask.shape), mask) > 0.85
