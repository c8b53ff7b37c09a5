"""Depth segmentation on ray-traced scenes, with coarse masks as the colour evidence."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scenes import BIN, ROOM, TABLE, create_block, create_cylinder, render_scene
from tokencut_rt.evaluation.metrics import compute_overlap
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.depth.evidence import ColourEvidence
from tokencut_rt.runtime.depth.instances import Instances
from tokencut_rt.runtime.depth.segmentation import segment_coarse_masks, segment_rgbd
from tokencut_rt.runtime.detector.selection import DEFAULT_MIN_CONFIDENCE
from tokencut_rt.runtime.structures.packed_masks import PackedMasks

EMPTY_EVIDENCE = ColourEvidence.from_masks(np.zeros((0, 30, 40), bool), np.zeros(0))
PILE = (
    create_block(-0.02, 0, (0.22, 0.16, 0.05), yaw=15),
    create_cylinder(-0.04, 0, 0.035, 0.1, base=0.05),
    create_block(0.13, -0.1, (0.08, 0.08, 0.11), yaw=40),
)


def to_patch_masks(*masks):
    """Downsample `masks` to 8-pixel patches, which extend onto the ground."""
    coverage = [
        cv2.resize(mask * np.float32(1), (40, 30), interpolation=cv2.INTER_AREA) for mask in masks
    ]
    return np.array(coverage) > 0.3


def segment_scene(scene, masks=None):
    """Segment `scene`. By default, one colour mask covers all objects."""
    masks = to_patch_masks(scene.labels > 0) if masks is None else to_patch_masks(*masks)
    return segment_coarse_masks(scene.depth, masks, np.linspace(0.9, 0.8, len(masks)))


def assert_matches_scene(instances, scene, min_f_measure=0.95):
    assert len(instances) == scene.labels.max()
    score = compute_overlap(instances.labels, scene.labels)
    assert score.f_measure > min_f_measure
    assert score.accurate_fraction == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ground": ROOM, "pitch": 30},
        {"ground": BIN, "pitch": 80},
        {"holes": 0.05, "noise": 0.002, "size_wh": (640, 480)},
        {"noise": 0, "size_wh": (403, 301)},
    ],
    ids=["table", "floor and wall", "bin", "noise and holes", "odd size"],
)
def test_touching_and_stacked_objects_are_separated(options):
    scene = render_scene(PILE, **options)
    assert_matches_scene(segment_scene(scene), scene)


def test_box_occluded_by_cylinder_is_one_object():
    scene = render_scene(
        [create_block(0, 0.08, (0.3, 0.05, 0.08)), create_cylinder(0, -0.03, 0.04, 0.25)], pitch=35
    )
    left = scene.masks[0] & (np.arange(320) < 160)
    assert_matches_scene(
        segment_scene(scene, [left, scene.masks[0] & ~left, scene.masks[1]]), scene
    )


def test_distant_coplanar_objects_are_not_joined_across_an_occluder():
    blocks = [create_block(x, 0, (0.07, 0.07, 0.04)) for x in (-0.13, 0.13)]
    scene = render_scene([*blocks, create_block(0, 0, (0.22, 0.25, 0.03), base=0.04)], pitch=85)
    assert_matches_scene(segment_scene(scene, scene.masks), scene, 0.9)


def test_detached_hole_under_a_colour_mask_is_not_part_of_the_object():
    scene = render_scene([create_cylinder(0, 0, 0.04, 0.1)])
    hole = np.zeros_like(scene.masks[0])
    hole[16:24, 40:48] = True
    scene.metres[hole] = 0
    instances = segment_scene(scene, [scene.masks[0] | hole])
    assert (len(instances), instances.labels[hole].max()) == (1, 0)


def test_adjacent_boxes_are_not_merged():
    scene = render_scene(
        [create_block(x, 0, (0.09, 0.12, 0.08)) for x in (-0.11, 0, 0.11)], pitch=70
    )
    assert_matches_scene(segment_scene(scene), scene)


@pytest.mark.parametrize("pitch", [35, 75])
def test_cup_includes_interior_and_bottom(pitch):
    scene = render_scene([create_cylinder(0, 0, 0.09, 0.08, lid=False)], pitch=pitch)
    assert_matches_scene(segment_scene(scene), scene, 0.9)


def test_convex_box_with_two_colour_masks_is_not_split():
    scene = render_scene([create_block(0, 0, (0.3, 0.2, 0.05))], pitch=70)
    left = scene.masks[0] & (np.arange(320) < 160)
    assert_matches_scene(segment_scene(scene, [left, scene.masks[0] & ~left]), scene)


@pytest.mark.parametrize("kind", ["flat", "no depth", "transparent", "specular highlight"])
def test_object_missed_by_depth_uses_colour_mask(kind):
    second = create_block(0.12, 0, (0.15, 0.2, 0.0002 if kind == "flat" else 0.1))
    scene = render_scene([create_cylinder(-0.1, 0, 0.04, 0.12), second])
    mask = scene.masks[1]
    if kind == "no depth":
        scene.metres[mask] = 0
    elif kind == "transparent":
        scene.metres[mask] = render_scene([]).metres[mask]
    elif kind == "specular highlight":
        scene.metres[cv2.erode(mask.view(np.uint8), np.ones((31, 31))) > 0] = 0
    assert_matches_scene(segment_scene(scene, scene.masks), scene, 0.88)


def test_table_is_rejected_despite_colour_mask():
    scene = render_scene(PILE[2:])
    assert_matches_scene(segment_scene(scene, [scene.masks[0], scene.labels == 0]), scene)


def test_freestanding_objects_are_detected_without_colour():
    scene = render_scene(PILE, ground=ROOM)
    instances = segment_rgbd(scene.depth, EMPTY_EVIDENCE)
    assert_matches_scene(instances, scene)
    assert instances.confidence.min() > DEFAULT_MIN_CONFIDENCE


def test_oversized_object_is_not_split():
    scene = render_scene(
        [create_block(0, 0, (0.3, 0.2, 0.05)), create_block(0, 0.07, (0.3, 0.06, 0.2))]
    )
    assert len(segment_scene(scene)) == 2
    scene.metres *= 4
    assert len(segment_scene(scene)) == 1


def test_empty_scene_and_disallowed_pixels_have_no_objects():
    for ground in ((TABLE,), ROOM, BIN):
        assert not len(segment_rgbd(render_scene([], ground, pitch=70).depth, EMPTY_EVIDENCE))
    scene = render_scene(PILE)
    allowed = ~scene.masks[2]
    instances = segment_rgbd(
        scene.depth,
        ColourEvidence.from_masks(to_patch_masks(scene.labels > 0), np.ones(1)),
        allowed,
    )
    assert np.count_nonzero(instances.confidence > DEFAULT_MIN_CONFIDENCE) == 2
    assert not instances.labels[~allowed].any()


@given(st.integers(0, 2**32 - 1))
def test_random_input_gives_consecutive_labels(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 70, 2))
    blocks = rng.choice([0, 0.5, 0.52, 0.6, 40], rng.integers(1, 12, 2))
    metres = cv2.resize(blocks, shape[::-1], interpolation=cv2.INTER_NEAREST)
    masks = rng.random((seed % 4, *rng.integers(1, 6, 2))) < 0.5
    evidence = ColourEvidence.from_masks(masks, np.linspace(0.9, 0.6, len(masks)))
    instances = segment_rgbd(DepthMap.from_array(metres, (60, 60, 30, 30), shape), evidence)
    assert instances.labels.shape == shape
    assert set(np.unique(instances.labels)) - {0} == set(range(1, len(instances) + 1))
    assert (np.diff(instances.confidence) <= 0).all()
    assert ((instances.confidence >= 0) & (instances.confidence <= 1)).all()
    assert instances.to_grid_masks((3, 4)).any((1, 2)).all()


def test_point_box_and_mask_prompts_match_instances():
    labels = np.zeros((20, 30), np.uint16)
    labels[2:8, 3:9], labels[10:18, 12:28] = 1, 2
    instances = Instances(
        PackedMasks.from_masks([labels == 1, labels == 2], None, (20, 30)), np.array([0.9, 0.8])
    )
    assert np.array_equal(instances.to_grid_masks((10, 6)), labels[1::2, 2::5] == [[[1]], [[2]]])
    assert instances.masks.xyxy.tolist() == [[3, 2, 9, 8], [12, 10, 28, 18]]
    assert [
        instances.match_point(4, 3),
        instances.match_point(0, 0),
        instances.match_point(-26, 3),
    ] == [
        0,
        None,
        None,
    ]
    assert [instances.match_box((11, 9, 29, 19)), instances.match_box((0, 0, 30, 20))] == [1, None]
    assert [instances.match_mask(labels == 2), instances.match_mask(labels == 0)] == [1, None]
    assert (instances.select_objects([1]).labels == (labels == 2)).all()
