import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from tokencut_rt import TokenCutError
from tokencut_rt.io.sources.intrinsics import read_intrinsics
from tokencut_rt.runtime.depth.depth_map import Camera

MATRIX = [500, 0, 320, 0, 501, 240, 0, 0, 1]
PROJECTION = [400, 0, 310, 0, 0, 401, 230, 0, 0, 0, 1, 0]
FOCAL = {"fx": 500, "fy": 501, "cx": 320, "cy": 240}
SIZE = {"width": 640, "height": 480}
COEFFICIENTS = [-0.2, 0.05, 1e-05, 0.002, 0.0]
PINHOLE = Camera(500, 501, 320, 240)
SIZED = replace(PINHOLE, size_hw=(480, 640))
DISTORTED = replace(SIZED, distortion=tuple(COEFFICIENTS))
FISHEYE = replace(SIZED, distortion=tuple(COEFFICIENTS[:4]), fisheye=True)
REALSENSE = {"fx": 500, "fy": 501, "ppx": 320, "ppy": 240, "coeffs": COEFFICIENTS, **SIZE}
COLUMN_MAJOR = {"intrinsic_matrix": [500, 0, 0, 0, 501, 0, 320, 240, 1], **SIZE}

ROS_CALIBRATION = f"""image_width: 640
image_height: 480
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [500.,   0., 320.,
           0., 501., 240.,
           0.,   0.,   1.]
distortion_model: plumb_bob
distortion_coefficients: {{rows: 1, cols: 5, data: {COEFFICIENTS}}}
rectification_matrix: {{rows: 3, cols: 3, data: [1, 0, 0, 0, 1, 0, 0, 0, 1]}}
projection_matrix: {{rows: 3, cols: 4, data: {PROJECTION}}}
"""
ROS1_ECHO = f"""header:
  seq: 7
  stamp:
    secs: 1700000000
    nsecs:  80000000
  frame_id: "camera"
height: 480
width: 640
distortion_model: "plumb_bob"
D: {COEFFICIENTS}
K: {MATRIX}
P: {PROJECTION}
binning_x: 0
binning_y: 0
roi:
  x_offset: 0
  y_offset: 0
  height: 0
  width: 0
  do_rectify: False
---
"""
ROS2_ECHO = (
    ROS1_ECHO.lower().replace(" [", "\n- ").replace(", ", "\n- ").replace("]", "").replace('"', "")
)
KALIBR = f"""cam0:
  cam_overlaps: [1]
  camera_model: pinhole
  distortion_coeffs: {COEFFICIENTS[:4]}
  distortion_model: equidistant
  intrinsics: [500, 501, 320, 240]
  resolution: [640, 480]
  rostopic: /cam0/image_raw
"""
KALIBR_RIG = KALIBR + KALIBR.replace("cam0", "cam1").replace("equidistant", "radtan")


def read_content(tmp_path, content, selector="", depth_file=None, encoding="utf-8"):
    path = tmp_path / "camera #1.txt"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return read_intrinsics(f"{path}{selector}", depth_file)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (FOCAL | {"model": "D435", "distance": 2, "skew": 0, "distortion": None}, PINHOLE),
        (np.reshape(MATRIX, (3, 3)).tolist(), PINHOLE),
        ("# K\n5e2 0 320\n0 501 240\n0 0 1\n", PINHOLE),
        ("500 0 320 0\n0 501 240 0\n0 0 1 0\n0 0 0 1", PINHOLE),
        (FOCAL | {"skew": 2}, replace(PINHOLE, skew=2)),
        ({"K": [500, 2, *MATRIX[2:]]}, replace(PINHOLE, skew=2)),
        (FOCAL | {"camera_matrix": {"rows": 3, "cols": 3, "data": MATRIX}}, PINHOLE),
        (ROS_CALIBRATION, DISTORTED),
        (ROS1_ECHO * 2 + ROS1_ECHO[:170], DISTORTED),
        ("---\n" + ROS2_ECHO, DISTORTED),
        ({"k": MATRIX, "d": COEFFICIENTS, "distortion_model": "plumb_bob", **SIZE}, DISTORTED),
        (
            ROS1_ECHO.replace("binning_x: 0", "binning_x: 2")
            .replace("x_offset: 0", "x_offset: 100")
            .replace("width: 0", "width: 400"),
            replace(DISTORTED, fx=250, cx=110, size_hw=(480, 200)),
        ),
        (COLUMN_MAJOR, SIZED),
        (COLUMN_MAJOR | {"depth_scale": 4000}, replace(SIZED, metres_per_unit=0.00025)),
        ({"parameters": [{"intrinsic": COLUMN_MAJOR}] * 2}, SIZED),
        ({"intrinsic_matrix": np.reshape(MATRIX, (3, 3)).tolist()}, PINHOLE),
        (REALSENSE | {"model": "distortion.inverse_brown_conrady"}, DISTORTED),
        (REALSENSE | {"model": 4, "depth_scale": 1e-4}, replace(DISTORTED, metres_per_unit=1e-4)),
        (REALSENSE | {"model": "Kannala Brandt4"}, FISHEYE),
        (
            {"depth": FOCAL | {"fx": 380, "depth_scale": 1e-4}, "color": REALSENSE},
            replace(DISTORTED, metres_per_unit=1e-4),
        ),
        (FOCAL | SIZE | {"depth_scale": 0.1}, replace(SIZED, metres_per_unit=1e-4)),
        ({"cam_K": MATRIX, "depth_scale": 1.0}, replace(PINHOLE, metres_per_unit=1e-3)),
        (KALIBR, FISHEYE),
        (KALIBR_RIG.replace("/cam0/", "/rgb/"), FISHEYE),
        (
            {"fx": 500, "fy": 501, "x_offset": 320, "y_offset": 240}
            | {"img_width": 640, "img_height": 480},
            SIZED,
        ),
        (
            {"image_size": SIZE, "intrinsics": FOCAL}
            | {"distortion": {"model": "fisheye", "k1": -0.2, "k2": 0.05, "k3": 1e-5, "k4": 0.002}},
            FISHEYE,
        ),
        (
            FOCAL | {"k1": 0.1, "k3": 0.3, "p1": 0.2},
            replace(PINHOLE, distortion=(0.1, 0, 0.2, 0, 0.3, *[0] * 7)),
        ),
    ],
)
def test_calibration_formats_give_complete_camera(tmp_path, content, expected):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read_content(tmp_path, content, encoding=encoding) == expected


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
@pytest.mark.parametrize("expected", [DISTORTED, FISHEYE])
def test_opencv_file_storage_is_read(tmp_path, suffix, expected):
    path = tmp_path / f"camera.{suffix}"
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    fields = {"image_width": 640, "image_height": 480, "board_width": 9, "square_size": 0.025}
    fields |= {"calibration_time": "12:00", "fisheye_model": int(expected.fisheye)}
    fields["camera_matrix"] = np.reshape(MATRIX, (3, 3)).astype(float)
    fields["distortion_coefficients"] = np.array(expected.distortion)
    for name, value in fields.items():
        storage.write(name, value)
    storage.writeComment("flags: +fix_k4")
    storage.release()
    assert read_intrinsics(path) == expected
    content = path.read_text()
    assert read_content(tmp_path, content.replace("%YAML 1.2\n---", "%YAML:1.0")) == expected
    with pytest.raises(TokenCutError, match="cannot be parsed"):
        read_content(tmp_path, content[: content.index("501")])


def test_numbers_mappings_and_numpy_files_are_read(tmp_path):
    assert read_intrinsics("500, 501,320 240") == read_intrinsics(FOCAL) == PINHOLE
    np.save(tmp_path / "k.npy", np.reshape(MATRIX, (3, 3)))
    assert read_intrinsics(tmp_path / "k.npy") == PINHOLE
    np.savez(tmp_path / "k.npz", mtx=np.reshape(MATRIX, (3, 3)), dist=[COEFFICIENTS])
    assert read_intrinsics(tmp_path / "k.npz") == replace(DISTORTED, size_hw=None)
    for text in ("500,501", "missing.json", str(tmp_path)):
        with pytest.raises(TokenCutError, match="intrinsics must be fx,fy,cx,cy"):
            read_intrinsics(text)


def test_selector_and_frame_index_choose_camera(tmp_path):
    assert not read_content(tmp_path, KALIBR_RIG, "#cam1").fisheye
    rectified = Camera(400, 401, 310, 230, size_hw=(480, 640))
    assert read_content(tmp_path, ROS_CALIBRATION, "#rectified") == rectified
    scene = {index: {"cam_K": [500 + index, *MATRIX[1:]], "depth_scale": 1} for index in (2, 12)}
    assert read_content(tmp_path, scene, depth_file="depth/000012.png").fx == 512
    assert read_content(tmp_path, scene, "#2", "depth/000012.png").fx == 502
    with pytest.raises(TokenCutError, match=r"several cameras.*#2, #12"):
        read_content(tmp_path, scene, depth_file="depth/000003.png")
    with pytest.raises(TokenCutError, match=r"no camera 'cam2'.*#cam0, #cam1"):
        read_content(tmp_path, KALIBR_RIG, "#cam2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a: [1", "cannot be parsed"),
        ('{"fx": 500,', "cannot be parsed"),
        ("camera", "has no camera"),
        ({"focal": 500}, "has no camera"),
        ({"fx": 500, "fy": 500}, "expected fx, fy, cx and cy"),
        (FOCAL | {"fx": "500,5"}, "fx must be finite numbers, got '500,5'"),
        ({"K": COLUMN_MAJOR["intrinsic_matrix"]}, "transposed"),
        ({"K": [0] * 9}, "not calibrated"),
        (FOCAL | {"K": PROJECTION}, "disagree"),
        (FOCAL | {"width": 640}, "a width and a height"),
        (FOCAL | {"radial_distortion": [0.1, 0]}, "'radial_distortion' is not supported"),
        (FOCAL | {"png_depth_scale": 6553.5}, "'png_depth_scale' is not supported"),
        (FOCAL | {"roi": [1, 2, 30, 40]}, "roi must have x_offset"),
        (FOCAL | {"depth_scale": 50}, "ambiguous"),
        (FOCAL | {"k1": 0.1, "k4": 0.1}, "need a distortion_model"),
        (FOCAL | {"d": [0.1, 0.2]}, "distortion must be 4 or 5"),
        (REALSENSE | {"model": "distortion.ftheta"}, "got 'distortion.ftheta'"),
        (KALIBR.replace("equidistant", "fov"), "got 'fov'"),
        (KALIBR.replace("pinhole", "omni"), "camera_model must be pinhole"),
        (KALIBR_RIG, "several cameras.*#cam0, #cam1"),
    ],
)
def test_unusable_calibration_error_names_file_and_cause(tmp_path, content, cause):
    with pytest.raises(TokenCutError, match=f"camera #1.txt.*{cause}"):
        read_content(tmp_path, content)
