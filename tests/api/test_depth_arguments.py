import json

import numpy as np
import pytest
from PIL import Image

from tests.support.footage import render_frame

RGB, MASK = render_frame(10)


def test_call_and_locate_read_same_depth_and_calibration_files(tmp_path, small_cut):
    counts = np.where(MASK, 10000, 15000).astype(np.uint16)
    Image.fromarray(counts).save(depth := tmp_path / "000007.png")
    matrix = [400, 0, 223.5, 0, 400, 159.5, 0, 0, 1]  # at twice the image's size
    camera = {"cam_K": matrix, "depth_scale": 0.1, "width": 448, "height": 320}
    calibration = tmp_path / "scene_camera.json"
    calibration.write_text(json.dumps({6: camera | {"depth_scale": 1}, 7: camera}))

    found, intrinsics = small_cut(RGB), (200, 200, 111.5, 79.5)
    expected = found.locate(counts, intrinsics, metres_per_unit=1e-4).centre
    assert expected[0, 2] == pytest.approx(1)
    np.testing.assert_allclose(found.locate(depth, calibration).centre, expected)
    np.testing.assert_allclose(found.locate(str(depth), camera).centre, expected)
    placement = small_cut(RGB, depth=depth, intrinsics=calibration).placement
    np.testing.assert_allclose(placement.centre, expected, atol=0.05)
