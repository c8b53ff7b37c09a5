"""Pick order and blockers on ray-traced scenes with ground-truth masks."""

import numpy as np
import pytest

from tests.runtime.depth.helpers import locate_masks, render_placement
from tests.support.scenes import BIN, TABLE, create_block, create_cylinder, render_scene

PITCHES = pytest.mark.parametrize("pitch", [40, 60, 89])


@PITCHES
def test_stack_is_picked_from_the_top(pitch):
    objects = [
        create_block(0, 0, (0.24, 0.16, 0.04)),
        create_block(0, 0, (0.05, 0.05, 0.04), base=0.08),
        create_block(0, 0, (0.14, 0.08, 0.04), base=0.04),
        create_cylinder(0.22, 0.1, 0.03, 0.06),
    ]
    _, placement = render_placement(objects, pitch=pitch)
    assert placement.pick_order.tolist() == [1, 3, 2, 0]
    assert placement.is_pickable.tolist() == [False, True, False, True]
    assert ["covered" in names for names in placement.pick_blockers] == [True, False, True, False]


@PITCHES
@pytest.mark.parametrize(
    "objects",
    [
        [create_block(0, 0, (0.2, 0.05, 0.04)), create_block(0.1, 0, (0.08, 0.2, 0.02), base=0.04)],
        [create_cylinder(0, 0, 0.1, 0.05, lid=False), create_block(0, 0.02, (0.04, 0.04, 0.04))],
        [
            create_block(0.05, 0, (0.12, 0.06, 0.05)),
            create_block(-0.04, 0, (0.2, 0.04, 0.01), base=0.04, tilt=-22),
        ],
    ],
    ids=["across the end", "in a bowl", "leaning"],
)
def test_only_the_lower_object_is_covered(objects, pitch):
    _, placement = render_placement(objects, pitch=pitch)
    assert ["covered" in names for names in placement.pick_blockers] == [True, False]
    assert placement.pick_order.tolist() == [1, 0]


@PITCHES
def test_occlusion_by_a_separate_object_is_not_cover(pitch):
    objects = [create_block(0, 0.06, (0.24, 0.05, 0.06)), create_cylinder(0, -0.03, 0.03, 0.18)]
    _, placement = render_placement(objects, gripper_width=0.085, pitch=pitch)
    assert placement.pick_blockers == [(), ()]
    np.testing.assert_allclose(placement.grasp.width, (0.05, 0.06), atol=0.008)


@PITCHES
@pytest.mark.parametrize("neighbour_height", [0.06, 0.08])
@pytest.mark.parametrize("gap", [0.003, 0.03])
def test_fingers_need_a_gap_beside_the_object(pitch, neighbour_height, gap):
    neighbours = [
        create_block(side * (0.05 + gap), 0, (0.05, 0.2, neighbour_height)) for side in (-1, 1)
    ]
    _, placement = render_placement(
        [create_block(0, 0, (0.05, 0.15, 0.06)), *neighbours], 0.085, pitch=pitch
    )
    assert placement.pick_blockers[0][:1] == (("no_clearance",) if gap < 0.01 else ())


@PITCHES
def test_unreported_object_covers_the_one_below(pitch):
    scene = render_scene(
        [create_block(0, 0, (0.2, 0.07, 0.04)), create_cylinder(0.05, 0, 0.025, 0.03, 0.04)],
        pitch=pitch,
    )
    assert locate_masks(scene.masks[:1], scene.depth).pick_blockers == [("covered",)]


@pytest.mark.parametrize("pitch", [30, 45])
def test_taller_object_behind_is_not_cover(pitch):
    objects = [create_block(0, 0, (0.2, 0.06, 0.06)), create_block(0, 0.06, (0.06, 0.06, 0.15))]
    _, placement = render_placement(objects, pitch=pitch)
    assert "covered" not in placement.pick_blockers[0]


def test_grasp_turns_away_from_bin_wall():
    scene, placement = render_placement(
        [create_block(0.218, 0, (0.05, 0.07, 0.06))], 0.085, ground=BIN, pitch=89
    )
    assert placement.pick_blockers == [()]
    assert abs((scene.axes @ placement.grasp.rotation[0, :, 1])[1]) > 0.99
    assert placement.grasp.width[0] == pytest.approx(0.07, abs=0.007)


def test_grasp_moves_along_object_past_an_obstacle():
    ground = TABLE, create_block(0, 0.045, (0.06, 0.04, 0.05))
    scene, placement = render_placement(
        [create_block(0, 0, (0.3, 0.04, 0.05))], 0.085, ground=ground, pitch=89
    )
    assert placement.pick_blockers == [()]
    assert abs(scene.to_world(placement.grasp.position[0])[0]) > 0.04


def test_flat_sheet_has_no_clearance():
    _, placement = render_placement([create_block(0, 0, (0.12, 0.06, 0.0003))], pitch=80)
    assert placement.pick_blockers == [("no_clearance",)]


@PITCHES
@pytest.mark.parametrize(
    "wide",
    [create_block(0, -0.08, (0.16, 0.11, 0.05), 20), create_cylinder(0, -0.08, 0.05, 0.12)],
    ids=["block", "can"],
)
def test_object_wider_than_the_opening_comes_last_without_a_grasp(wide, pitch):
    _, placement = render_placement(
        [wide, create_block(0.2, 0.1, (0.1, 0.05, 0.05))], 0.085, pitch=pitch
    )
    assert placement.pick_blockers == [("too_wide",), ()]
    assert placement.pick_order.tolist() == [1, 0]
    assert np.isnan(placement.grasp.position[0]).all()
    assert placement.grasp.pixel[0].tolist() == [-1, -1]
    assert np.isfinite(placement.box.size).all()


@pytest.mark.parametrize(
    ("size", "scale", "expected"),
    [((0.5, 0.2, 0.2), 4, "too_large"), ((0.02, 0.02, 0.05), 4, "low_resolution")],
)
def test_furniture_and_distant_slivers_get_no_grasp(size, scale, expected):
    scene = render_scene([create_block(0, 0, size)])
    scene.metres *= scale
    (record,) = locate_masks(scene.masks, scene.depth).to_dicts()
    assert (record["grasp"], record["pick_blockers"]) == (None, [expected])
    assert record["box_3d"]


def test_depth_range_selects_the_layer_in_range():
    scene = render_scene([])
    scene.metres[:], scene.metres[100:140, 100:125] = 2, 0.5
    masks = np.zeros((2, 240, 320), bool)
    masks[0, 100:140, 100:160] = masks[1, :50, :50] = True
    assert locate_masks(masks, scene.depth).centre[:, 2].tolist() == [2, 2]
    placement = locate_masks(masks, scene.depth, depth_range=(0.2, 1.2))
    assert placement.centre[0, 2] == 0.5
    assert placement.pick_blockers == [(), ("out_of_range",)]


def test_more_than_eight_objects_and_duplicate_masks_are_all_pickable():
    objects = [
        create_block(x, y, (0.05, 0.04, 0.04))
        for x in (-0.18, -0.06, 0.06, 0.18)
        for y in (-0.12, 0, 0.12)
    ]
    scene = render_scene(objects, pitch=75)
    placement = locate_masks(scene.masks[[*range(12), 0]], scene.depth, gripper_width=0.085)
    assert placement.is_pickable.all()
    assert (np.diff(placement.box.centre[placement.pick_order, 2]) >= 0).all()
