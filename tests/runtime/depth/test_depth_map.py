from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tokencut_rt import TokenCutError
from tokencut_rt.runtime.depth.depth_map import Camera, DepthMap

SIZE = 48, 64
CAMERA = 60, 61, 32, 24
MATRIX = np.array([[60, 0, 32], [0, 61, 24], [0, 0, 1.0]])
METRES = np.full(SIZE, 0.8, np.float32)


@pytest.mark.parametrize(
    ("depth", "intrinsics", "unit"),
    [
        (METRES, CAMERA, None),
        (METRES[..., None].astype(np.float16), MATRIX, None),
        (np.full(SIZE, 800, ">u2"), MATRIX.ravel().tolist(), None),
        (np.full(SIZE, 8000, np.int32, order="F"), CAMERA, 1e-4),
        (np.ma.array(METRES), CAMERA, None),
    ],
)
def test_supported_dtypes_and_intrinsics_give_equal_depth(depth, intrinsics, unit):
    depth_map = DepthMap.from_array(depth, intrinsics, SIZE, unit)
    np.testing.assert_allclose(depth_map.metres, METRES, rtol=1e-3)
    assert depth_map.camera == Camera(*CAMERA)
    assert not np.shares_memory(depth_map.metres, depth)
    assert DepthMap.from_array(depth_map, None, SIZE) is depth_map


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"depth": METRES[::2, ::2]}, "32 x 24 but the image is 64 x 48.*aligned"),
        ({"depth": np.zeros((*SIZE, 3), np.uint8)}, "3 channels"),
        ({"depth": METRES * 1000}, "unit is implausible.*800 m away.*millimetres"),
        ({"depth": np.ones(SIZE, np.uint16)}, "unit is implausible.*0.001 m away"),
        ({"depth": np.ones(SIZE, np.uint8)}, "unit of uint8"),
        ({"depth": -METRES}, "negative"),
        ({"depth": METRES > 0}, "numbers"),
        ({"metres_per_unit": 0}, "metres_per_unit"),
        ({"depth": METRES * 1e6}, "unit is implausible"),
        ({"depth": np.full(SIZE, 800, np.uint16), "metres_per_unit": 1000}, "8e.05 m away"),
        ({"intrinsics": Camera(*CAMERA, size_hw=(36, 64))}, "64 x 36.*64 x 48.*aspect ratio"),
        ({"intrinsics": 2 * MATRIX}, "must have the form"),
        ({"intrinsics": None}, "needs `intrinsics`"),
        ({"intrinsics": np.zeros((3, 3))}, "calibrated"),
        ({"intrinsics": (0.9, 1.2, 0.5, 0.5)}, "in pixels"),
        ({"intrinsics": MATRIX.T}, "transposed"),
        ({"distortion": (0.1, 0.2)}, "distortion"),
    ],
)
def test_invalid_input_raises_with_cause(overrides, cause):
    with pytest.raises(TokenCutError, match=cause):
        DepthMap.from_array(**{"depth": METRES, "intrinsics": CAMERA, "size_hw": SIZE} | overrides)


def test_crop_preserves_3d_points():
    depth = DepthMap.from_array(METRES, CAMERA, SIZE, distortion=(0.1, 0, 0, 0, 0))
    cropped = depth.crop_to_box((10, 20, 40, 30)).unproject_pixels(np.array([5]), np.array([2]))
    np.testing.assert_allclose(cropped, depth.unproject_pixels(np.array([15]), np.array([22])))


@pytest.mark.parametrize(
    ("depth", "unit"),
    [
        (np.full(SIZE, 8000, np.uint16), None),
        (np.full(SIZE, 8000, np.float32), None),
        (METRES, None),
        (np.full(SIZE, 800, np.uint16), 1e-3),
    ],
)
def test_calibration_unit_applies_to_raw_counts_unless_overridden(depth, unit):
    camera = replace(Camera.of(CAMERA), metres_per_unit=1e-4)
    np.testing.assert_allclose(DepthMap.from_array(depth, camera, SIZE, unit).metres, 0.8, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "value", [1e-42, 1e-20, 1e-5, -0.0, -1, np.nan, np.inf, -np.inf, 65504, 65535, 1e6, 1e10, 3e38]
)
def test_invalid_value_becomes_hole_in_any_fraction_of_image(value, dtype):
    for row_count in (4, 40):
        depth = METRES.astype(dtype)
        depth[:row_count] = value
        metres = DepthMap.from_array(depth, CAMERA, SIZE).metres
        assert not metres[:row_count].view(np.uint32).any()
        assert (metres[row_count:] == METRES[row_count:]).all()


def assert_only_measurements_remain(values, metres):
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32)
    expected = np.where((rounded >= np.float32(1e-3)) & (rounded <= 1000), rounded, np.float32(0))
    assert metres.flags.c_contiguous
    np.testing.assert_array_equal(metres.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
def test_every_float_bit_pattern_is_measurement_or_hole(dtype):
    """Cover every sign and exponent, with zero, full and random lower bits."""
    shift, rng = 8 * np.dtype(dtype).itemsize - 16, np.random.default_rng(0)
    lower_bits = np.array([0, (1 << shift) - 1, *rng.integers(0, 1 << shift, 2)], np.uint64)
    bits = np.arange(1 << 16, dtype=np.uint64) << np.uint64(shift) | lower_bits[:, None]
    values = bits.astype(dtype.replace("f", "u")).view(dtype)
    depth = DepthMap.from_array(values, CAMERA, values.shape, metres_per_unit=1)
    assert_only_measurements_remain(values, depth.metres)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    bits=arrays.arrays(np.uint32, arrays.array_shapes(min_dims=2, max_dims=2, max_side=5)),
    distortion=st.sampled_from([None, (-0.01, 0, 0, 0)]),
)
def test_tiny_strided_depth_gives_finite_points_or_unit_error(bits, distortion):
    values = bits.view(np.float32).T[::-1]
    try:
        depth = DepthMap.from_array(values, CAMERA, values.shape, distortion=distortion)
    except TokenCutError as error:
        assert "implausible" in str(error) or "negative" in str(error)  # noqa: PT017
        return
    assert_only_measurements_remain(values, depth.metres)
    rows, columns = np.indices(values.shape).reshape(2, -1)
    assert np.isfinite(depth.unproject_pixels(columns, rows)).all()


def test_pixels_beyond_fold_of_lens_model_become_holes(caplog):
    depth = DepthMap.from_array(METRES, (38, 38, 31.5, 23.5), SIZE, distortion=(-0.3, 0, 0, 0))
    rows, columns = np.indices(SIZE)
    radii = np.hypot(columns - 31.5, rows - 23.5) / 38  # r - 0.3 r^3 peaks at 0.7027
    assert depth.metres[radii < 0.7].all()
    assert not depth.metres[radii > 0.703].any()
    assert "gives no ray" in caplog.text


def test_calibration_without_size_warns_once_if_off_centre(caplog):
    for intrinsics in ((60, 60, 18, 12), (120, 120, 37, 25), (120, 120, 37, 25)):
        DepthMap.from_array(METRES[:25, :37], intrinsics, (25, 37))
    assert ["another size" in record.message for record in caplog.records] == [True]
