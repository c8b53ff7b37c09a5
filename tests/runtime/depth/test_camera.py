from dataclasses import replace

import cv2
import numpy as np
import pytest

from tokencut_rt.runtime.depth.depth_map import Camera, DepthMap

SIZE = 60, 80
MATRIX = np.array([[38, 0, 39.5], [0, 39, 29.5], [0, 0, 1]])
ROWS, COLUMNS = np.indices(SIZE).reshape(2, -1)
PIXELS = np.stack([COLUMNS, ROWS], 1)
ZERO = np.zeros(3)


@pytest.mark.parametrize(
    ("distortion", "fisheye"),
    [
        ((-0.3, 0.09, 0, 0, 0), False),
        ((0.6, 0.3, 0.002, -0.004), False),
        ((2.2, 0.35, 0, 0, 0.002, 2.55, 1.0, 0.035), False),
        ((0.5, -2.6, 0.0007, -0.0003, 1.5, 0.38, -2.4, 1.4), False),
        ((2.2, 0.35, 0.001, -0.001, 0.002, 2.45, 0.6, 0.01, 0.001, 0, -0.001, 0.0001), False),
        ((-0.2, 0.05, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0.03, -0.05), False),
        ((0.02, -0.01, 0.004, 0.001), True),
        ((0, 0, 0, 0), True),
    ],
)
def test_rays_invert_opencv_projection_at_every_pixel(distortion, fisheye):
    depth = DepthMap.from_array(np.ones(SIZE), Camera.of(MATRIX, distortion, fisheye), SIZE)
    assert depth.metres.all()
    points = depth.unproject_pixels(COLUMNS, ROWS).astype(float)
    project = cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
    pixels = project(points[:, None], ZERO, ZERO, MATRIX, np.array(distortion, float))[0]
    np.testing.assert_allclose(pixels[:, 0], PIXELS, atol=1e-3)
    np.testing.assert_allclose(depth.camera.project_points(points), PIXELS, atol=1e-3)


@pytest.mark.parametrize("distortion", [None, (1e-12, 0, 0, 0)])
def test_skew_is_applied(distortion):
    matrix = MATRIX + np.array([[0, 3, 0], [0, 0, 0], [0, 0, 0]])
    camera = Camera.of(matrix, distortion)
    rays = camera.compute_rays(COLUMNS, ROWS)
    np.testing.assert_allclose(camera.project_points(2 * rays), PIXELS, atol=1e-4)
    assert np.isnan(camera.project_points([(0, 0, 0), (1, 1, -1)])).all()
    np.testing.assert_allclose((rays @ matrix.T)[:, :2], PIXELS, atol=1e-4)


def test_scaled_camera_gives_same_rays_at_image_corners():
    camera = replace(Camera.of(MATRIX, (-0.2, 0.05, 0, 0)), skew=2, size_hw=SIZE)
    for height, width in ((15, 20), (240, 320), (38, 50)):  # 37.5 rows were rounded
        scaled = camera.scale_to_size((height, width))
        np.testing.assert_allclose(
            scaled.compute_rays(np.array([0, width]) - 0.5, np.array([0, height]) - 0.5),
            camera.compute_rays(np.array([0, 80]) - 0.5, np.array([0, 60]) - 0.5),
            atol=1e-5,
        )


def test_distortion_argument_replaces_that_of_camera():
    camera = Camera.of(MATRIX, (0.1, 0, 0, 0))
    assert Camera.of(camera) is camera
    assert Camera.of(camera, (0.2, 0, 0, 0)) == Camera.of(MATRIX, (0.2, 0, 0, 0))
