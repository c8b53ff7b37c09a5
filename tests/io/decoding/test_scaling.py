import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.samples import load_photo
from tokencut_rt.io.decoding.scaling import PixelScaler

GREY = load_photo("coffee", (60, 80))[:, :, 1].copy()
GREY[0, :2] = 0, 255
THERMAL = np.rint(7800 + GREY * (600 / 255)).astype(np.uint16)


def compute_error(scaled, expected=GREY):
    return np.abs(scaled.astype(int) - expected)


@pytest.mark.parametrize("bits", range(8, 17))
def test_any_bit_depth_round_trips(bits):
    shifted = GREY.astype(np.uint16) << (bits - 8)
    stretched = np.rint(GREY * ((2**bits - 1) / 255)).astype(np.uint16)
    for raw in (shifted, stretched):
        np.testing.assert_array_equal(PixelScaler()(raw), GREY)


@pytest.mark.parametrize(
    "raw",
    [
        THERMAL,
        GREY.astype(np.int16) * 8 - 1000,
        GREY.astype(np.int32) * 1000 + 2_000_000_000,
        np.float32(20 + GREY / 15),
        GREY / 127.5 - 1,
        np.float16(GREY / 255),
    ],
    ids=["thermal counts", "signed", "32 bits", "degrees", "-1 to 1", "float16"],
)
def test_narrow_or_offset_range_is_stretched(raw):
    assert compute_error(PixelScaler()(raw)).max() <= 1


@pytest.mark.parametrize("raw", [THERMAL, GREY.astype(np.uint16) * 4], ids=["thermal", "10 bits"])
def test_outlier_pixels_do_not_affect_range(raw):
    with_outliers = raw.copy()
    with_outliers[5, ::8], with_outliers[9, ::8] = 65535, 0
    assert (PixelScaler()(with_outliers) != PixelScaler()(raw)).sum() <= 20


def test_dark_8_bit_range_is_not_stretched():
    dark = GREY // 8
    for raw in (dark / 255, dark.astype(np.uint16)):
        np.testing.assert_array_equal(PixelScaler()(raw), dark)


def test_blank_scene_noise_is_not_amplified():
    blank = np.random.default_rng(0).normal(8000, 2, GREY.shape).astype(np.uint16)
    assert PixelScaler()(blank).std() < 3


def test_alpha_is_scaled_separately():
    rgb = load_photo("coffee", (60, 80))
    raw = np.dstack([rgb.astype(np.uint16) * 4, GREY.astype(np.uint16) * 257])
    np.testing.assert_array_equal(PixelScaler()(raw), np.dstack([rgb, GREY]))


def test_fixed_range_does_not_apply_to_uint8():
    scaler = PixelScaler((8000, 8256))
    assert scaler(np.uint16([[0, 8000, 8100, 9000]])).tolist() == [[0, 0, 100, 255]]
    assert scaler(GREY) is GREY


@pytest.mark.parametrize("raw", [THERMAL, GREY.astype(np.uint16) * 4], ids=["thermal", "10 bits"])
def test_stream_does_not_flicker_with_transient_hot_object(raw):
    hot = raw.copy()
    hot[:20, :20] = raw.max() + 3000
    scaler = PixelScaler()
    backgrounds = np.int16([scaler(frame)[20:] for frame in [raw, hot, raw, hot, hot, raw, raw]])
    assert np.abs(np.diff(backgrounds, axis=0)).max() <= 3
    np.testing.assert_array_equal(backgrounds[-1], backgrounds[-2])


def test_stream_range_tracks_sensor_drift():
    scaler = PixelScaler()
    *_, last = (scaler(THERMAL + 3 * step) for step in range(1500))
    assert np.ptp(last) > 55
    assert np.isin(last, (0, 255)).mean() < 0.02


@pytest.mark.parametrize("first", [GREY * np.uint16(0), GREY * np.uint16(257)])
def test_stream_range_resets_after_bad_first_frame(first):
    scaler = PixelScaler()
    scaler(first)
    assert compute_error(scaler(THERMAL)).max() <= 1


def create_stream_strategy(dtype):
    floats = st.floats(-(2.0**100), 2.0**100, width=32) if "f" in dtype else None
    return arrays.arrays(dtype, (3, 4, 5), elements=floats)


@given(st.sampled_from(["u2", ">i2", "i4", "u8", "i1", "f4", "f8"]).flatmap(create_stream_strategy))
@pytest.mark.filterwarnings("error")
def test_scaling_is_monotonic(stream):
    scaler = PixelScaler()
    for raw in stream:
        scaled = scaler(raw)
        assert scaled.dtype == np.uint8
        assert (np.diff(scaled.ravel()[np.argsort(raw, axis=None)].astype(int)) >= 0).all()


def test_gpu_scaling_matches_host(cupy):
    scaled = PixelScaler()(cupy.asarray(THERMAL))
    np.testing.assert_array_equal(scaled.get(), PixelScaler()(THERMAL))
