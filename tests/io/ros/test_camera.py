from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from tests.support.ros_messages import make_camera_info_fields
from tokencut_rt import TokenCutError
from tokencut_rt.io.ros import topics
from tokencut_rt.io.ros.camera import parse_camera_info

SENSOR_HW = 240, 320
K, P = (300, 310, 160, 120), (240, 250, 150, 110)
PLUMB_BOB = -0.2, 0.05, 0.001, -0.002, 0


def make_camera_info(roi=(0, 0, 0, 0), distortion=(), model="plumb_bob", **overrides):
    region = dict(zip(("x_offset", "y_offset", "width", "height"), roi, strict=True))
    fields = make_camera_info_fields(SENSOR_HW, K, P, distortion, model) | overrides
    return SimpleNamespace(**fields, roi=SimpleNamespace(**region))


def unproject_pixel(pixel, camera_info, rectified, size_hw=SENSOR_HW):
    """Return the 3D point of `pixel` at a depth of 1 m."""
    camera = parse_camera_info(camera_info, rectified).scale_to_size(size_hw)
    return camera.compute_rays(*np.array([pixel]).T)[0]


def test_rectified_image_uses_p_without_distortion():
    point = unproject_pixel((224, 60), make_camera_info(distortion=PLUMB_BOB), rectified=True)
    assert point == pytest.approx((74 / 240, -50 / 250, 1), abs=1e-6)


@pytest.mark.parametrize(
    ("model", "distortion"),
    [
        ("", ()),
        ("plumb_bob", PLUMB_BOB),
        ("rational_polynomial", (0.4, -0.1, 0.001, 0, 0.01, 0.6, -0.05, 0)),
        ("equidistant", (0.02, -0.01, 0, 0)),
        ("equidistant", (0, 0, 0, 0)),
    ],
)
def test_raw_image_uses_k_with_distortion(model, distortion):
    camera = make_camera_info(distortion=distortion, model=model)
    point = unproject_pixel((290, 30), camera, rectified=False).astype(float)
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    zero, coefficients = np.zeros((3, 1)), np.array(distortion or (0, 0, 0, 0), float)
    pixel = project(point[None, None], zero, zero, camera.k.reshape(3, 3), coefficients)[0]
    assert pixel.ravel() == pytest.approx((290, 30), abs=0.1)


@pytest.mark.parametrize("rectified", [True, False])
def test_binning_and_roi_map_to_sensor_rays(rectified):
    cropped = make_camera_info((40, 30, 200, 150), PLUMB_BOB, binning_x=2, binning_y=3)
    expected = unproject_pixel(
        (40 + 2 * 70, 30 + 3 * 10), make_camera_info(distortion=PLUMB_BOB), rectified
    )
    assert unproject_pixel((70, 10), cropped, rectified, (50, 100)) == pytest.approx(
        expected, abs=1e-5
    )


def test_zero_matrix_falls_back_to_other_matrix():
    assert unproject_pixel((190, 0), make_camera_info(p=np.zeros(12)), True)[0] == pytest.approx(
        30 / 300
    )
    assert unproject_pixel((190, 0), make_camera_info(k=np.zeros(9)), False)[0] == pytest.approx(
        40 / 240
    )


@pytest.mark.parametrize(
    ("camera", "cause"),
    [
        (make_camera_info(k=np.zeros(9), p=np.zeros(12)), "not calibrated"),
        (
            make_camera_info(width=640, height=360),
            "size of 640 x 360, but the image is 320 x 240",
        ),
        (make_camera_info(distortion=(0.1, 0.2), model="double_sphere"), "'double_sphere'"),
    ],
)
def test_invalid_calibration_is_rejected(camera, cause):
    with pytest.raises(TokenCutError, match=cause):
        unproject_pixel((0, 0), camera, rectified=False)


@pytest.mark.parametrize(
    ("topic", "rectified"),
    [
        ("/camera/camera/color/image_raw", False),
        ("/camera/image_color/compressed", False),
        ("/direct/image_raw", False),
        ("/camera/camera/infra1/image_rect_raw", True),
        ("/zed/zed_node/rgb/image_rect_color", True),
        ("/drawer/image", True),
    ],
)
def test_is_rectified_uses_topic_name(topic, rectified):
    assert topics.is_rectified(topic) == rectified
