import numpy as np
import pytest

from tests.support.samples import load_golden_answers, load_photo, unpack_mask
from tokencut_rt import TokenCut
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.kernels.cpu import CpuKernels
from tokencut_rt.runtime.refine.crf import DenseCrf
from tokencut_rt.runtime.refine.refinement import apply_refiner, refine_detections
from tokencut_rt.runtime.structures.boxes import compute_bounding_box, compute_mask_iou
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections

METHODS = ["crf", "bilateral"]


def refine_patch_masks(method, image, *patch_masks):
    detections = GridDetections.from_objects(
        [(mask, 1.0) for mask in patch_masks], patch_masks[0], None
    )
    return refine_detections(
        CpuKernels(),
        method,
        detections,
        Frame(image),
        Geometry.from_source_size(image.shape[:2], "native", 16),
    )


@pytest.mark.parametrize("method", METHODS)
def test_patch_mask_is_refined_to_image_edge(method):
    y, x = np.mgrid[:160, :208]
    disc = (y - 77) ** 2 + (x - 99) ** 2 < 55**2
    noise = np.random.default_rng(0).integers(0, 5, (160, 208, 3))
    image = np.where(disc[..., None], (200, 40, 40), (30, 90, 160)) + noise
    patches = disc.reshape(10, 16, 13, 16).mean((1, 3)) > 0.5
    refined = refine_patch_masks(method, image.astype(np.uint8), patches)
    assert compute_mask_iou(refined.packed_masks.to_dense()[0], disc) > 0.99


def test_erased_object_falls_back_if_first_and_is_dropped_otherwise():
    first, second = np.zeros((2, 10, 10), bool)
    first[2, 2] = second[7, 7] = True
    result = refine_patch_masks("crf", np.zeros((160, 160, 3), np.uint8), first, second)
    assert [compute_bounding_box(mask) for mask in result.packed_masks.to_dense()] == [
        (32, 32, 48, 48)
    ]


@pytest.mark.slow
def test_crf_matches_pydensecrf():
    pytest.importorskip("pydensecrf.densecrf")
    from benchmarks.reference_solvers import refine_with_pydensecrf

    ious = []
    for image, answer in load_golden_answers("tokencut", every=40):
        rgb = to_frame(image).to_rgb()
        coarse = Geometry.from_source_size(rgb.shape[:2], "native", 16).map_cells_to_pixels(
            unpack_mask(answer["mask_hex"], answer["grid_hw"])
        )
        ious.append(
            compute_mask_iou(
                DenseCrf(CpuKernels(), rgb).compute_soft_mask(coarse) > 0.5,
                refine_with_pydensecrf(rgb, coarse),
            )
        )
    assert np.median(ious) > 0.96


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size_hw", [(1, 1), (3, 500), (300, 450), (1700, 2500)])
def test_boxes_match_full_size_masks(method, size_hw):
    found = TokenCut(size=160, refine=method, max_objects=2, min_confidence=0)(
        load_photo("coffee", size_hw)
    )
    assert found.masks.shape[1:] == found.soft_mask.shape == size_hw
    assert found.xyxy.tolist() == [list(compute_bounding_box(mask)) for mask in found.masks]
    assert max(found.packed_masks.soft_levels.shape) <= 1024
    assert found.masks.sum(0).max() == 1


def test_detector_masks_are_refined_from_logits_and_never_dropped():
    logits = np.full((2, 20, 20), -4, np.float32)
    logits[0, 2:13, 2:13] = logits[1, 17, 17] = 4  # not aligned to patches
    detections = GridDetections.from_logits(np.ones(2), logits, np.zeros((10, 10)))
    geometry, received = Geometry.from_source_size((160, 160), "native", 16), []

    def clear_mask(coarse):
        received.append(coarse)
        return np.zeros(coarse.shape, np.uint8)

    upsampled = detections.to_packed_masks(geometry).to_dense()
    large, small = apply_refiner("crf", detections, geometry, clear_mask).packed_masks.to_dense()
    assert upsampled[0].sum() > large.sum() > 0.9 * upsampled[0].sum()  # only the edge is removed
    np.testing.assert_array_equal(small, upsampled[1])
    np.testing.assert_array_equal(received, upsampled)
