"""The kernels that index by data, on every kind of float32 bit pattern and on degenerate shapes.

The last test runs the others again with Numba's bounds checks, which raise `IndexError` where a
kernel would otherwise corrupt memory.
"""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import ROOT
from tokencut_rt.host import get_cache_directory
from tokencut_rt.kernels.cpu.label_images import count_pairs
from tokencut_rt.kernels.cpu.surfaces import fill_watershed
from tokencut_rt.runtime.depth.cloud import pad_cells
from tokencut_rt.runtime.depth.depth_map import Camera, DepthMap
from tokencut_rt.runtime.depth.evidence import ColourEvidence
from tokencut_rt.runtime.depth.placement import Placement
from tokencut_rt.runtime.depth.registration import register_depth
from tokencut_rt.runtime.depth.segmentation import segment_rgbd
from tokencut_rt.runtime.detector.selection import select_candidates
from tokencut_rt.runtime.structures.drawing import draw_objects
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.packed_masks import PackedMasks, compute_pixel_boxes
from tokencut_rt.runtime.structures.region import Crop

SPECIAL_VALUES = np.float32(
    [0, -0.0, 1e-45, 1e-42, 1e-20, 1e-3, 1e3, 65535, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan]
)
GENERATORS = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def choose_shape(rng, sides=(1, 2, 3, 7, 33, 64, 90)):
    return tuple(rng.choice(sides, 2).tolist())


def enlarge_blocks(blocks, shape):
    """Resize the last two axes of `blocks` to `shape`, by nearest neighbour."""
    rows, columns = (np.arange(a) * b // a for a, b in zip(shape, blocks.shape[-2:], strict=True))
    return blocks[..., rows[:, None], columns]


def corrupt_values(rng, values):
    """Return `values` as float32, with random bit patterns in single pixels and in whole blocks."""
    values = values.astype(np.float32, order="C")
    for shape in (values.shape, (*values.shape[:-2], 5, 5)):
        bits = rng.integers(0, 2**32, shape, np.uint32).view(np.float32)
        patterns = np.where(rng.random(shape) < 0.5, bits, rng.choice(SPECIAL_VALUES, shape))
        is_replaced = rng.random(shape) < rng.choice([0, 0.02, 0.2, 1], p=[0.3, 0.3, 0.3, 0.1])
        source, mask = (enlarge_blocks(a, values.shape[-2:]) for a in (patterns, is_replaced))
        np.copyto(values, source, where=mask)
    return values


def create_depth_map(rng):
    shape = choose_shape(rng)
    metres = enlarge_blocks(rng.choice([0.4, 0.45, 0.5, 0.5, 0.5], (5, 5)), shape)
    focal_length, distortion = rng.choice([20, 80, 200, 1e5]), rng.choice([0, 0, -0.3])
    camera = Camera.of(
        (focal_length, focal_length, shape[1] / 2, shape[0] / 2), (distortion, 0, 0, 0)
    )
    return DepthMap.from_array(corrupt_values(rng, metres), camera, shape, metres_per_unit=1)


def create_masks(rng, shape):
    return enlarge_blocks(rng.random((rng.integers(0, 10), 5, 5)) < rng.random(), shape)


@given(GENERATORS)
def test_any_depth_gives_disjoint_nonempty_instances(rng):
    depth, masks = create_depth_map(rng), create_masks(rng, choose_shape(rng, (1, 5, 10)))
    instances = segment_rgbd(depth, ColourEvidence.from_masks(masks, np.full(len(masks), 0.9)))
    dense = instances.masks.to_dense()
    assert dense.any((1, 2)).all()
    assert (dense.sum(0) <= 1).all()
    assert np.array_equal(instances.to_grid_masks(depth.size_hw), dense)


@given(GENERATORS)
def test_any_depth_gives_finite_grasps_for_pickable_objects(rng):
    depth = create_depth_map(rng)
    masks = PackedMasks.from_masks(list(create_masks(rng, depth.size_hw)), None, depth.size_hw)
    placement = Placement(masks, depth)
    assert sorted(placement.pick_order) == list(range(len(placement)))
    for index in np.flatnonzero(placement.is_pickable):
        grasp = placement.grasp
        assert masks.contains_pixel(index, *grasp.pixel[index])
        assert np.isfinite([*grasp.position[index], *grasp.quaternion[index]]).all()
        assert grasp.width[index] > 0
    black, labels = np.zeros((*depth.size_hw, 3), np.uint8), range(1, len(placement) + 1)
    overlay = draw_objects(black, masks, labels, wireframes=placement.project_wireframes())
    assert overlay.shape == black.shape


@given(GENERATORS)
def test_any_depth_registers_to_finite_depth(rng):
    depth, shape, transform = create_depth_map(rng), choose_shape(rng), np.eye(4)
    transform[:3, 3] = rng.choice([0, 0.05, -0.5, 1e6], 3, p=[0.4, 0.4, 0.1, 0.1])
    camera = Camera.of((60, 60, shape[1] / 2, shape[0] / 2))
    metres = register_depth(depth, camera, shape, transform).metres
    assert metres.shape == shape
    assert np.isfinite(metres).all()


@given(GENERATORS)
def test_watershed_keeps_its_seeds_for_any_costs(rng):
    shape = choose_shape(rng)
    seeds = pad_cells(rng.choice(np.int32([0, 0, 0, 1, 2]), shape), 1)
    costs, inverse_depth = (pad_cells(corrupt_values(rng, rng.random(shape)), 1) for _ in range(2))
    labels = seeds.copy()
    fill_watershed(labels, costs, inverse_depth, 1e3)
    assert np.array_equal(labels * (seeds > 0), seeds)
    assert not labels[~(inverse_depth > 0) & (seeds == 0)].any()


@given(GENERATORS)
def test_any_logits_give_masks_that_match_their_boxes(rng):
    grid_hw, size_hw = choose_shape(rng, (1, 2, 7)), choose_shape(rng)
    cells_hw = 2 * grid_hw[0], 2 * grid_hw[1]
    logits = corrupt_values(rng, np.where(create_masks(rng, cells_hw), 3, -6))
    crops = LogitCrops.from_dense(logits)
    assert np.array_equal(crops.areas, (logits > 0).sum((1, 2)))
    assert np.array_equal(crops.count_intersections(crops).diagonal(), crops.areas)
    assert np.array_equal(crops.sum_weights(np.ones(cells_hw)), crops.areas)

    geometry = Geometry(size_hw, cells_hw, 2)
    for selected in (crops, select_candidates(crops, 0.9, 5)[1]):
        grid = GridDetections.from_logits(np.ones(selected.count), selected, np.zeros(grid_hw))
        assert (compute_pixel_boxes(selected, geometry) <= size_hw[::-1] * 2).all()
        for masks in (
            PackedMasks.from_logits(selected, geometry),
            PackedMasks.from_patches(grid.masks, geometry),
        ):
            assert np.array_equal(masks.to_dense().sum((1, 2)), masks.areas)
            assert [masks.unpack_crop(i).sum() for i in range(selected.count)] == [*masks.areas]


@given(GENERATORS)
def test_clipped_runs_match_dense_masks(rng):
    height, width = size_hw = choose_shape(rng)
    dense, left, top = create_masks(rng, size_hw), int(rng.integers(width)), height // 3
    allowed = np.zeros(size_hw, bool)
    allowed[top:, left:] = rng.random((height - top, width - left)) < 0.7
    crop = Crop((left, top, width, height), size_hw, allowed[top:, left:].copy())
    clipped = PackedMasks.from_masks(list(dense), None, size_hw).clip_to_crop(crop)
    assert np.array_equal(clipped.to_dense(), dense & allowed)


@pytest.mark.slow
def test_kernels_pass_with_bounds_checks():
    if numba.config.BOUNDSCHECK:  # proves that the checks are on, in the subprocess
        with pytest.raises(IndexError):
            count_pairs(np.zeros(1, np.int32), np.zeros(0, np.int32), np.zeros((1, 1), np.int32))
        return
    # Numba's cache key omits these options. Without optimisation, the kernels compile faster.
    cache_directory = str(get_cache_directory() / "numba-bounds-checked")
    options = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0", "NUMBA_CACHE_DIR": cache_directory}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(
        command, env=os.environ | options, cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
