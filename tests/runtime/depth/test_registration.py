import cv2
import numpy as np
import pytest
from scipy.ndimage import binary_erosion

from tokencut_rt.kernels.cpu import lens
from tokencut_rt.runtime.depth.depth_map import Camera, DepthMap
from tokencut_rt.runtime.depth.registration import register_depth

DEPTH_CAMERA, DEPTH_SIZE = Camera.of((50, 50, 49.5, 39.5), (0.1, 0, 0, 0)), (80, 100)


def make_transform(rotation=(0, 0, 0), translation=(0, 0, 0)):
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = cv2.Rodrigues(np.array(rotation, float))[0], translation
    return transform


def render_card(camera, size_hw, pose):
    """Render a card at z = 0.5 in front of a wall at z = 1. `pose` maps the camera to the world."""
    rows, columns = np.indices(size_hw).reshape(2, -1)
    rays, origin = camera.compute_rays(columns, rows) @ pose[:3, :3].T, pose[:3, 3]
    card, wall = (0.5 - origin[2]) / rays[:, 2], (1 - origin[2]) / rays[:, 2]
    on_card = (np.abs(origin + rays * card[:, None])[:, :2] < 0.1).all(1)
    return np.where(on_card, card, wall).reshape(size_hw)


@pytest.mark.parametrize(
    ("camera", "size_hw", "rotation"),
    [
        (Camera.of((200, 200, 79.5, 59.5)), (120, 160), (0.02, -0.05, 0)),
        (Camera.of((200, 200, 79.5, 59.5), (-0.3, 0.1, 0, 0)), (120, 160), (0, 0, 0.8)),
        (Camera.of((50, 50, 19.5, 14.5), (0, 0, 0, 0), fisheye=True), (30, 40), (0, 0, 0)),
    ],
)
def test_registered_depth_matches_view_of_other_camera(camera, size_hw, rotation):
    pose = make_transform(rotation, (0.04, 0.01, -0.02))
    source = render_card(DEPTH_CAMERA, DEPTH_SIZE, np.eye(4))
    depth = DepthMap.from_array(source, DEPTH_CAMERA, DEPTH_SIZE)
    actual = register_depth(depth, camera, size_hw, np.linalg.inv(pose)).metres
    expected = render_card(camera, size_hw, pose)
    assert (np.abs(actual - expected)[binary_erosion(expected < 0.7, iterations=3)] < 0.003).all()
    assert 0.005 < (actual == 0).mean() < 0.06  # the wall that the card hides from the depth camera
    assert (np.abs(actual - expected)[actual > 0] > 0.003).mean() < 0.035  # at the card's outline


def test_points_beyond_fold_of_lens_model_do_not_wrap_into_image():
    metres = np.ones(DEPTH_SIZE)
    metres[:, :3] = 0.2  # at radii where r - r^3 is back near 0
    depth = DepthMap.from_array(metres, (50, 50, 49.5, 39.5), DEPTH_SIZE)
    camera = Camera.of((100, 100, 19.5, 14.5), (-1, 0, 0, 0))
    assert (register_depth(depth, camera, (30, 40), np.eye(4)).metres == 1).all()


def test_kernel_stays_in_bounds_for_any_depth_and_transform(monkeypatch):
    """Run the kernel as Python, where an index past an array's end raises an error."""
    for name in ("register_depth", "_project_row"):
        monkeypatch.setattr(lens, name, getattr(lens, name).py_func)
    rng, camera = np.random.default_rng(0), Camera.of((6, 6, 1, 1))
    for _ in range(100):
        source_hw, size_hw = (tuple(rng.integers(1, 6, 2).tolist()) for _ in range(2))
        values = rng.integers(0, 1 << 32, source_hw, np.uint32).view(np.float32)
        values[rng.random(source_hw) < 0.5] = 0.1
        transform = make_transform(rng.normal(0, 0.5, 3), rng.normal(0, 0.05, 3))
        with np.errstate(all="ignore"):
            metres = register_depth(DepthMap(values, camera), camera, size_hw, transform).metres
        assert ((metres == 0) | ((metres >= 1e-3) & (metres <= 1e3))).all()
