import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from tests.runtime.depth.helpers import locate_masks, render_placement
from tests.support.scenes import (
    BIN,
    ROOM,
    TABLE,
    create_block,
    create_cylinder,
    create_rotation,
    render_scene,
)
from tokencut_rt.runtime.depth.boxes import to_quaternions
from tokencut_rt.runtime.depth.depth_map import DepthMap


def compute_line_angle(direction, other):
    """Return the angle in degrees between two undirected lines."""
    return np.degrees(np.arccos(min(abs(np.dot(direction, other)), 1)))


@pytest.mark.parametrize(
    ("dtype", "metre", "invalid"),
    [(np.uint16, 1000, 0), (np.uint16, 1000, 65535), (np.float32, 1, np.nan), (float, 1, np.inf)],
)
def test_centre_and_extent_ignore_invalid_pixels_and_the_background(dtype, metre, invalid):
    depth, masks = np.full((480, 640), 4.0 * metre, dtype), np.zeros((2, 480, 640), bool)
    depth[140:240, 370:570] = 2 * metre
    depth[np.random.default_rng(0).random(depth.shape) < 0.3] = depth[:20] = invalid
    masks[0, 128:256, 352:576] = masks[1, :20] = True
    placement = locate_masks(masks, DepthMap.from_array(depth, (500, 500, 320, 240), (480, 640)))
    np.testing.assert_allclose(placement.centre, [(0.6, -0.2, 2), [np.nan] * 3], atol=0.01)
    np.testing.assert_allclose(placement.extent[0], (0.8, 0.4, 0), atol=0.02)
    assert (placement.points[0][:, 2] == 2).all()
    assert placement.points[1].shape == (0, 3)
    assert np.isnan(placement.grasp.quaternion[1]).all()
    assert json.loads(json.dumps(placement.to_dicts(), allow_nan=False))[1]["grasp"] is None


@settings(max_examples=10)
@given(st.integers(0, 179), st.integers(35, 89), st.floats(-0.1, 0.1))
def test_block_box_and_top_grasp_match_ground_truth(yaw, pitch, x):
    scene, placement = render_placement(
        [create_block(x, 0.02, (0.16, 0.06, 0.09), yaw)], pitch=pitch, holes=0.1
    )
    box, grasp, axes = placement.box, placement.grasp, create_rotation((0, 0, 1), yaw)
    np.testing.assert_allclose(box.size[0], (0.16, 0.06, 0.09), atol=0.007)
    np.testing.assert_allclose(scene.to_world(box.centre[0]), (x, 0.02, 0.045), atol=0.004)
    assert compute_line_angle(scene.axes @ box.rotation[0, :, 0], axes[:, 0]) < 3
    np.testing.assert_allclose(scene.to_world(grasp.position[0]), (x, 0.02, 0.09), atol=0.007)
    np.testing.assert_allclose(scene.axes @ grasp.approach[0], (0, 0, -1), atol=0.02)
    assert compute_line_angle(scene.axes @ grasp.rotation[0, :, 1], axes[:, 1]) < 3
    assert grasp.width[0] == pytest.approx(0.06, abs=0.007)
    # From above, the camera's y is the world's -y, so the yaw has the opposite sign.
    assert abs(np.sin(grasp.yaw[0] + np.radians(yaw + 90))) < 0.05
    assert np.linalg.det([box.rotation[0], grasp.rotation[0]]) == pytest.approx(1)


def test_tilted_block_gets_tilted_box():
    scene, placement = render_placement(
        [create_block(0, 0, (0.2, 0.08, 0.03), base=0.05, tilt=30)], pitch=60
    )
    np.testing.assert_allclose(placement.box.size[0], (0.2, 0.08, 0.03), atol=0.006)
    assert (
        compute_line_angle(
            scene.axes @ placement.grasp.approach[0], create_rotation((0, 1, 0), 30)[:, 2]
        )
        < 3
    )


def test_stacked_cylinder_box_ends_at_supporting_block():
    objects = [create_block(0, 0, (0.2, 0.2, 0.05)), create_cylinder(0, 0, 0.03, 0.1, base=0.05)]
    _, placement = render_placement(objects, ground=ROOM, pitch=85)
    np.testing.assert_allclose(
        placement.box.size, [(0.2, 0.2, 0.05), (0.06, 0.06, 0.1)], atol=0.007
    )


@pytest.mark.parametrize("pitch", [20, 45, 80])
@pytest.mark.parametrize(
    "wall", [(0, 0.09, (3, 0.02, 0.6)), (0.14, 0, (0.02, 3, 0.6))], ids=["back", "side"]
)
def test_box_beside_wall_stays_upright(pitch, wall):
    """The pack is closer to the wall than to the table."""
    x, y, size = wall
    objects = [
        create_block(0, 0.02, (0.24, 0.11, 0.02), base=0.08),
        create_block(0, 0.02, (0.05, 0.05, 0.08)),
    ]
    ground = TABLE, create_block(x, y, size)
    scene = render_scene(objects, ground, pitch)
    box = locate_masks(scene.masks[:1], scene.depth).box
    assert (scene.axes @ box.rotation[0, :, 2])[2] > 0.99
    np.testing.assert_allclose(box.size[0, :2], (0.24, 0.11), atol=0.012)


def test_boxes_in_bin_share_the_up_axis():
    objects = [
        create_block(x, y, (0.08, 0.05, 0.1)) for x, y in ((-0.2, 0), (0.2, 0.1), (0, 0.165))
    ]
    scene, placement = render_placement(objects, ground=BIN, pitch=70)
    assert ((placement.box.rotation[:, :, 2] @ scene.axes.T)[:, 2] > 0.99).all()


@pytest.mark.parametrize("cause", ["covered", "shiny lid", "shiny centre", "image border"])
@pytest.mark.parametrize("pitch", [25, 40, 55])
def test_can_with_unseen_top_is_grasped_at_its_diameter(cause, pitch):
    cover = [create_cylinder(0, 0, 0.06, 0.08, base=0.12)] * (cause == "covered")
    scene = render_scene(
        [create_cylinder(0, 0, 0.049, 0.12), *cover], pitch=pitch, size_wh=(480, 360)
    )
    masks, depth = scene.masks, scene.depth
    points = scene.to_world(depth.unproject_pixels(*np.indices(depth.size_hw).reshape(2, -1)[::-1]))
    x, y, z = points.T.reshape(3, *depth.size_hw)
    is_lid = masks[0] & (z > 0.117)
    if cause.startswith("shiny"):
        depth.metres[is_lid & (np.hypot(x, y) < (0.04 if cause == "shiny centre" else 1))] = 0
    elif cause == "image border":
        top = np.flatnonzero(is_lid.any(1))[-1]
        masks, depth = masks[:, top:], depth.crop_to_box((0, top, 480, 360))
    grasp = locate_masks(masks, depth).grasp
    assert grasp.width[0] == pytest.approx(0.098, abs=0.012)


def test_lying_cylinder_width_is_its_diameter():
    upright, rotation = (
        create_cylinder(0, -0.06, 0.06, 0.25, base=-0.125),
        create_rotation((1, 0, 0), 90),
    )
    _, placement = render_placement(
        [lambda origin, rays: upright(origin @ rotation.T, rays @ rotation.T)], pitch=89
    )
    assert placement.grasp.width[0] == pytest.approx(0.12, abs=0.006)


def test_wide_cup_is_grasped_at_its_rim():
    scene, placement = render_placement([create_cylinder(0, 0, 0.08, 0.07, lid=False)])
    x, y, z = scene.to_world(placement.grasp.position[0])
    assert np.hypot(x, y) == pytest.approx(0.08, abs=0.003)
    assert z > 0.04
    assert placement.grasp.width[0] < 0.02


def test_horizontal_view_gives_frontal_approach():
    scene, placement = render_placement([create_cylinder(0, 0, 0.03, 0.2)], pitch=12)
    assert abs((scene.axes @ placement.grasp.approach[0])[2]) < 0.05
    assert placement.grasp.width[0] == pytest.approx(0.06, abs=0.008)


def test_grasp_avoids_gap_in_mask_of_two_cylinders():
    scene = render_scene(
        [create_cylinder(-0.08, 0, 0.03, 0.1), create_cylinder(0.08, 0, 0.03, 0.1)]
    )
    merged_mask = np.zeros_like(scene.masks[:1])
    merged_mask[0, 70:140, 110:210] = True
    grasp = locate_masks(merged_mask, scene.depth).grasp
    x, y = grasp.pixel[0]
    assert scene.labels[y, x]
    assert grasp.width[0] < 0.07


@given(st.integers(0, 2**32 - 1))
def test_grasp_of_random_mask_is_inside_it_or_none(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 40, 2))
    metres = rng.choice([0, 0.5, 0.51, 3], shape) if seed % 2 else np.ones(shape)
    masks = rng.random((3, *shape)) < np.reshape([0, 0.01, 0.7], (3, 1, 1))
    placement = locate_masks(
        masks, DepthMap.from_array(metres, (500, 500, shape[1] / 2, shape[0] / 2), shape)
    )
    for mask, (x, y), record in zip(
        masks, placement.grasp.pixel, placement.to_dicts(), strict=True
    ):
        assert (record["box_3d"] is not None) == metres[mask].any()
        assert record["grasp"] is None or mask[y, x]
        assert record["grasp"] or record["pick_blockers"]
        json.dumps(record, allow_nan=False)
    assert sorted(placement.pick_order) == [0, 1, 2]


def test_empty_placement_survives_pickling():
    _, placement = render_placement([])
    placement = pickle.loads(pickle.dumps(placement))
    assert (placement.centre.shape, placement.box.quaternion.shape) == ((0, 3), (0, 4))
    assert placement.to_dicts() == placement.points == []


def test_quaternions_match_scipy():
    rotations = [*Rotation.random(20, 0).as_matrix(), np.eye(3), np.diag([1.0, -1, -1])]
    restored = Rotation.from_quat(to_quaternions(np.array(rotations))).as_matrix()
    np.testing.assert_allclose(restored, rotations, atol=1e-6)


@pytest.mark.parametrize("pitch", [25, 35])
def test_box_of_wide_object_ends_at_its_narrow_support(pitch):
    objects = [create_cylinder(0, 0, 0.08, 0.05, base=0.12), create_cylinder(0, 0, 0.035, 0.12)]
    scene, placement = render_placement(objects, pitch=pitch)
    bottom = scene.to_world(placement.box.centre[0])[2] - placement.box.size[0, 2] / 2
    assert 0.08 < bottom < 0.13


def test_flying_pixels_do_not_join_an_object_to_its_background():
    scene = render_scene([])
    scene.metres[:] = np.interp(np.arange(320), (160, 170), (0.5, 0.9))
    masks = np.zeros((1, 240, 320), bool)
    masks[0, 100:140, 120:180] = True
    assert locate_masks(masks, scene.depth).extent[0, 2] < 0.03


@pytest.mark.parametrize(
    "solid", [create_cylinder(0, 0.1, 0.044, 0.2), create_block(0, 0.1, (0.1, 0.08, 0.2), 10)]
)
@pytest.mark.parametrize("pitch", [25, 30])
def test_grasp_spans_tall_object_whose_top_is_seen_at_a_grazing_angle(solid, pitch):
    assert render_placement([solid], pitch=pitch)[1].grasp.width[0] > 0.075
