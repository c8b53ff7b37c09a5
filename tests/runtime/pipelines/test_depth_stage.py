"""Depth through the public interface, on real weights."""

import json
import pickle
import re
import runpy
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from tests.runtime.depth.helpers import locate_masks
from tests.support.samples import ROOT, get_data_path, load_photo
from tests.support.scenes import create_block, render_scene
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.evaluation.metrics import compute_overlap
from tokencut_rt.runtime.structures.boxes import compute_mask_iou


@pytest.fixture(scope="module")
def stack():
    """Render two stacked blocks with one texture, so that only depth separates them."""
    scene = render_scene(
        [create_block(0, 0, (0.26, 0.2, 0.08), 20), create_block(0, 0, (0.1, 0.1, 0.13), 50, 0.08)]
    )
    rgb = np.where(
        scene.labels[..., None], load_photo("coffee", (240, 320)), np.uint8([200, 205, 210])
    )
    return scene, rgb, {"depth": scene.metres, "intrinsics": scene.intrinsics}


@pytest.fixture(scope="module")
def detector():
    return TokenCut("objects", size=224, device="cpu")


def test_depth_separates_stacked_blocks_with_one_grasp_each(detector, stack):
    scene, rgb, depth = stack
    result = detector(rgb, **depth)
    score = compute_overlap(result.labels, scene.labels)
    assert (len(result), score.accurate_fraction) == (2, 1)
    assert "depth" in result.timings
    for label, (x, y) in enumerate(result.placement.grasp.pixel, 1):
        assert scene.labels[y, x] == score.matches[label]
    record = json.loads(json.dumps(pickle.loads(pickle.dumps(result))[1].to_dict()))
    assert record["objects"][0]["grasp"]["pixel"] == result.placement.grasp.pixel[1].tolist()


def test_prompts_select_depth_instances(detector, stack):
    scene, rgb, depth = stack
    lower, upper = locate_masks(scene.masks, scene.depth).grasp.pixel
    result = detector(rgb, point=[upper, (5, 5), lower], **depth)
    assert len(result) == 3
    assert compute_mask_iou(result.masks[0], scene.masks[1]) > 0.9
    assert compute_mask_iou(result.masks[2], scene.masks[0]) > 0.9
    assert compute_mask_iou(detector(rgb, mask=scene.masks[1], **depth).mask, scene.masks[1]) > 0.9


def test_roi_keeps_image_coordinates(detector, stack):
    scene, rgb, depth = stack
    detector.configure(roi=(50, 10, 280, 200))
    try:
        result = detector(rgb, **depth)
    finally:
        detector.configure(roi=None)
    assert compute_overlap(result.labels, scene.labels).accurate_fraction == 1
    centres = scene.to_world(result.placement.box.centre)
    np.testing.assert_allclose(centres[centres[:, 2].argmax()], (0, 0, 0.145), atol=0.01)


def test_cut_returns_one_object_without_table(small_cut, stack):
    scene, rgb, depth = stack
    result = small_cut(rgb, **depth)
    assert len(result) == 1
    assert max(compute_mask_iou(result.mask, mask) for mask in scene.masks) > 0.85


def test_empty_depth_returns_colour_result(detector, stack):
    scene, rgb, depth = stack
    result = detector(rgb, **depth | {"depth": np.zeros_like(scene.metres)})
    assert np.array_equal(result.masks, detector(rgb).masks)
    assert np.isnan(result.placement.grasp.position).all()
    with pytest.raises(TokenCutError, match="160 x 120 but the image is 320 x 240"):
        detector(rgb, **depth | {"depth": scene.metres[::2, ::2]})


def test_empty_depth_does_not_bypass_min_confidence(small_cut):
    blank, depth = np.full((96, 128, 3), 120, np.uint8), np.zeros((96, 128), np.uint16)
    assert len(small_cut(blank)) == 0
    assert len(small_cut(blank, depth=depth, intrinsics=(100, 100, 64, 48))) == 0


def test_gripper_width_and_depth_range_apply_to_results_and_locate(detector, stack):
    scene, rgb, depth = stack
    unrestricted = detector(rgb, **depth)
    upper, lower = unrestricted.placement.pick_order
    boundary = np.mean([points[:, 2].mean() for points in unrestricted.placement.points])
    detector.configure(gripper_width=0.085)
    try:
        narrow = detector(rgb, **depth)
        detector.configure(gripper_width=None, depth_range=(0, boundary))
        near = detector(rgb, **depth)
        prompted = detector(rgb, mask=scene.masks[0], **depth)
        without_depth = detector(rgb, **depth | {"depth": np.zeros_like(scene.metres)})
    finally:
        detector.configure(gripper_width=None, depth_range=None)
    record = json.loads(json.dumps(pickle.loads(pickle.dumps(narrow)).to_dict(), allow_nan=False))
    assert record["pick_order"] == [upper, lower]
    assert record["objects"][upper]["pick_blockers"] == ["too_wide"]
    assert record["objects"][upper]["grasp"] is None
    assert "covered" in record["objects"][lower]["pick_blockers"]
    assert narrow.locate(**depth, gripper_width=0.12).is_pickable[upper]
    assert near.xyxy.tolist() == [unrestricted.xyxy[upper].tolist()]
    assert prompted.placement.pick_blockers == [("covered", "out_of_range")]
    assert len(without_depth) == 0


@pytest.mark.parametrize(
    "option",
    [
        {"gripper_width": 85},
        {"gripper_width": 0},
        {"depth_range": (200, 1200)},
        {"depth_range": (1, 0.5)},
        {"depth_range": 1},
    ],
)
def test_invalid_picking_settings_are_rejected(detector, stack, option):
    _, rgb, depth = stack
    with pytest.raises(TokenCutError, match=f"{min(option)} must be .*in metres"):
        detector.configure(**option)
    with pytest.raises(TokenCutError, match=f"{min(option)} must be .*in metres"):
        detector(rgb).locate(**depth, **option)


def test_subset_is_still_covered_by_the_omitted_object(detector, stack):
    _, rgb, depth = stack
    result = detector(rgb, **depth)
    lower = result[result.placement.pick_order[1]]
    assert "covered" in lower.placement.pick_blockers[0]


def test_plot_draws_boxes_and_grasps_where_they_project(detector, stack):
    _, rgb, depth = stack
    result = detector(rgb, **depth)
    plot, wireframes = result.plot(np.zeros_like(rgb)), result.placement.project_wireframes()
    upper, lower = result.placement.pick_order
    palms = wireframes.grasps[:, 2].mean(1).round().astype(int)
    assert plot[palms[upper, 1], palms[upper, 0]].min() > 120
    assert (
        np.abs(wireframes.grasps[upper].mean((0, 1)) - result.placement.grasp.pixel[upper]).max()
        < 10
    )
    corners = wireframes.boxes[lower].reshape(-1, 2)
    np.testing.assert_allclose([*corners.min(0), *corners.max(0)], result.xyxy[lower], atol=8)
    x, y = wireframes.boxes[lower].mean(1).round().astype(int).T
    assert (plot[y, x].max(1) > 100).all()


def test_grasp_example_prints_pickable_object_first(detector, stack, tmp_path, monkeypatch, capsys):
    scene, rgb, _ = stack
    paths = [tmp_path / "rgb.png", tmp_path / "depth.png"]
    Image.fromarray(rgb).save(paths[0])
    Image.fromarray((scene.metres * 1000).round().astype(np.uint16)).save(paths[1])
    monkeypatch.setattr("tokencut_rt.TokenCut", lambda *_, **__: nullcontext(detector))
    monkeypatch.setattr(sys, "argv", ["", *map(str, [*paths, *scene.intrinsics])])
    runpy.run_path(str(ROOT / "examples/grasp_point.py"))
    pickable, blocked = capsys.readouterr().out.splitlines()
    assert float(re.search(r"width ([\d.]+) m", pickable)[1]) == pytest.approx(0.1, abs=0.01)
    assert blocked.endswith("covered")


@pytest.mark.slow
def test_real_clutter_excludes_floor_and_wall():
    directory = get_data_path("data", "tabletop")
    name = "test64"
    result = TokenCut("objects", device="cpu")(
        directory / "rgb" / f"{name}.jpg",
        depth=directory / "uncropped-depth" / f"{name}.png",
        intrinsics=directory / "intrinsics.json",
    )
    truth, cropped = (
        np.asarray(Image.open(directory / kind / f"{name}.png")) for kind in ("labels", "depth")
    )
    assert compute_overlap(result.labels, truth, cropped > 0).f_measure > 0.85
    assert result.mask[cropped == 0].mean() < 0.3
