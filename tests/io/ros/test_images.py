from contextlib import suppress
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.support.ros_messages import (
    make_compressed_depth_fields,
    make_compressed_fields,
    make_image_fields,
    make_zstd_fields,
)
from tests.support.samples import load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.io.ros.images import decode_depth_message, decode_image_message
from tokencut_rt.io.sources.images import to_frame

RGB = cv2.GaussianBlur(load_photo("astronaut", (48, 64)), (0, 0), 2)
BGR, GREY = RGB[:, :, ::-1], RGB[:, :, 1]


def decode_rgb(fields):
    return to_frame(decode_image_message(SimpleNamespace(**fields))).to_rgb()


def compute_mean_error(fields, expected=RGB):
    return np.abs(decode_rgb(fields).astype(int) - np.atleast_3d(expected)).mean()


def make_mosaic(pattern):
    pixels = np.empty_like(GREY)
    for index, colour in enumerate(pattern):
        row, column = divmod(index, 2)
        pixels[row::2, column::2] = RGB[row::2, column::2, "rgb".index(colour)]
    return pixels


def compute_yuv_planes():
    """Compute the limited-range Y, U and V planes of `RGB` from the definition of BT.601."""
    luma = RGB @ [0.299, 0.587, 0.114]
    blue, red = (RGB[:, :, 2] - luma) / 1.772, (RGB[:, :, 0] - luma) / 1.402
    planes = 16 + luma * 219 / 255, 128 + blue * 224 / 255, 128 + red * 224 / 255
    return [plane.round().astype(np.uint8) for plane in planes]


def make_yuv_fields(encoding, padding=0):
    y, u, v = compute_yuv_planes()
    if encoding == "nv24":
        chroma = make_image_fields(np.dstack([u, v]), encoding, 2 * padding)["data"]
        luma = make_image_fields(y, encoding, padding)
        return luma | {"data": np.concatenate([luma["data"], chroma])}
    if encoding.startswith("nv"):
        chroma = np.dstack([u, v] if encoding == "nv12" else [v, u])[::2, ::2]
        planes = np.vstack([y, chroma.reshape(len(chroma), -1)])
        return make_image_fields(planes, encoding, padding) | {"height": len(y)}
    chroma = np.dstack([u, v])[:, ::2].reshape(y.shape)
    luma_first = encoding in ("yuyv", "yuv422_yuy2")
    return make_image_fields(
        np.dstack([y, chroma] if luma_first else [chroma, y]), encoding, padding
    )


UINT8_IMAGES = {
    "rgb8": RGB,
    "bgr8": BGR,
    "8UC3": BGR,
    "rgba8": np.dstack([RGB, GREY]),
    "bgra8": np.dstack([BGR, GREY]),
    "8UC4": np.dstack([BGR, GREY]),
    "mono8": GREY,
    "8UC1": GREY,
    "8UC": GREY,
}


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("encoding", UINT8_IMAGES)
def test_8_bit_encodings_decode_exactly(encoding, padding):
    pixels = UINT8_IMAGES[encoding]
    assert (
        compute_mean_error(
            make_image_fields(pixels, encoding, padding), GREY if pixels.ndim == 2 else RGB
        )
        == 0
    )


@pytest.mark.parametrize(
    ("encoding", "encoding_8_bit", "dtype"),
    [
        ("mono16", "mono8", "u2"),
        ("rgb16", "rgb8", "u2"),
        ("bgr16", "bgr8", "u2"),
        ("rgba16", "rgba8", "u2"),
        ("bgra16", "bgra8", "u2"),
        ("8SC1", "mono8", "i1"),
        ("16UC3", "bgr8", "u2"),
        ("16SC1", "mono8", "i2"),
        ("32SC1", "mono8", "i4"),
        ("32FC3", "bgr8", "f4"),
        ("64FC1", "mono8", "f8"),
    ],
)
@pytest.mark.parametrize("order", "<>")
def test_high_bit_depth_encodings_scale_like_arrays(encoding, encoding_8_bit, dtype, order):
    def convert_dtype(pixels):
        factor = {"i1": 0.4, "f4": 1 / 255, "f8": 1 / 255}.get(dtype, 4)
        return (pixels * float(factor)).astype(dtype)

    expected = to_frame(convert_dtype(GREY if encoding_8_bit == "mono8" else RGB)).to_rgb()
    fields = make_image_fields(
        convert_dtype(UINT8_IMAGES[encoding_8_bit]).astype(order + dtype), encoding, padding=3
    )
    assert compute_mean_error(fields, expected) == 0


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_patterns_are_demosaiced(pattern):
    raw = make_mosaic(pattern)
    pixels_16_bit = (raw.astype(np.uint16) * 257).astype(">u2")
    assert compute_mean_error(make_image_fields(raw, f"bayer_{pattern}8", 3)) < 2.5
    assert (
        compute_mean_error(make_compressed_fields(raw, f"bayer_{pattern}8; png compressed ")) < 2.5
    )
    scaled = to_frame(RGB.astype(np.uint16) * 257).to_rgb()
    assert compute_mean_error(make_image_fields(pixels_16_bit, f"bayer_{pattern}16", 3), scaled) < 4


@pytest.mark.parametrize("padding", [0, 6])
@pytest.mark.parametrize(
    "encoding", ["yuv422", "uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21", "nv24"]
)
def test_yuv_encodings_convert_to_rgb(encoding, padding):
    assert compute_mean_error(make_yuv_fields(encoding, padding)) < 2


@pytest.mark.parametrize(("encoding", "step"), [("nv12", 96), ("nv21", 128), ("nv24", 192)])
def test_yuv_step_may_include_chroma(encoding, step):
    assert compute_mean_error(make_yuv_fields(encoding) | {"step": step}) < 2


@pytest.mark.parametrize(
    ("format", "matrix"),
    [
        ("jpeg", BGR),
        ("png", BGR),
        ("rgb8; jpeg compressed bgr8", BGR),
        ("rgb8; jpeg compressed rgb8", RGB),
        ("bgr8; png compressed rgb8", RGB),
        ("bgra8; tiff compressed bgr8", BGR),
        ("rgb8; tiff compressed ", RGB),
        ("rgba8; tiff compressed ", cv2.cvtColor(RGB, cv2.COLOR_RGB2RGBA)),
        ("bgr8; tiff compressed ", BGR),
        ("8UC3; tiff compressed ", BGR),
        ("rgb8; png", RGB),
        ("yuv422; jpeg compressed bgr8", BGR),
        ("bayer_rggb8; jpeg compressed bgr8", BGR),
    ],
)
def test_compressed_format_sets_channel_order(format, matrix):
    assert compute_mean_error(make_compressed_fields(matrix, format)) < 2


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_zstd_transport_restores_image_and_depth(codec):
    fields = make_zstd_fields(make_image_fields(BGR, "bgr8", padding=3), codec)
    assert compute_mean_error(fields) == 0
    depth = GREY.astype(">u2") * 9
    message = SimpleNamespace(**make_zstd_fields(make_image_fields(depth, "16UC1"), codec))
    assert (decode_depth_message(message) == depth).all()
    data = fields["data"]
    for damaged in (data[:0], data[:10], data[:20], data[:-100], np.append(data[:25], data[::-1])):
        with pytest.raises(TokenCutError, match=r"encoding|too short|damaged"):
            decode_rgb(fields | {"data": damaged})


def test_16_bit_png_keeps_bit_depth():
    pixels_16_bit = RGB.astype(np.uint16) * 4
    fields = make_compressed_fields(pixels_16_bit[:, :, ::-1], "rgb16; png compressed bgr16")
    assert compute_mean_error(fields, to_frame(pixels_16_bit).to_rgb()) == 0


DEPTHS = arrays(
    np.uint16, array_shapes(min_dims=2, max_dims=2), elements=st.just(0) | st.integers(0, 65535)
)


@given(DEPTHS, st.sampled_from(["", "png", "rvl"]))
def test_compressed_uint16_depth_round_trips(depth, codec):
    assert (
        decode_depth_message(SimpleNamespace(**make_compressed_depth_fields(depth, codec))) == depth
    ).all()


@pytest.mark.parametrize("codec", ["png", "rvl"])
def test_compressed_float_depth_round_trips(codec):
    metres = np.array([[0.5, 1.25, np.nan], [3.0, 12.0, 0.3]], np.float32)
    message = SimpleNamespace(**make_compressed_depth_fields(metres, codec))
    np.testing.assert_allclose(
        decode_depth_message(message), np.where(metres < 10, metres, np.nan), atol=2e-3
    )
    assert to_frame(decode_image_message(message)).size_hw == (2, 3)


@given(st.binary(max_size=40))
def test_arbitrary_rvl_is_decoded_or_rejected(body):
    header = bytes(12) + np.array([3, 2], "<u4").tobytes()
    message = SimpleNamespace(format="16UC1; compressedDepth rvl", data=header + body)
    try:
        outcome = decode_depth_message(message).shape
    except TokenCutError as error:
        outcome = str(error)
    assert outcome == (2, 3) or "damaged" in outcome


@pytest.mark.parametrize(
    ("decode", "fields", "cause"),
    [
        (decode_image_message, make_image_fields(RGB, "32FC2"), "got '32FC2'"),
        (decode_image_message, make_image_fields(RGB, "rgb8") | {"height": 999}, "too short"),
        (decode_image_message, make_image_fields(RGB, "rgb8") | {"step": 64}, "too short"),
        (decode_image_message, make_image_fields(GREY, "nv12"), "too short"),
        (decode_image_message, make_image_fields(GREY[:, :63], "nv12"), "even size"),
        (decode_image_message, {"format": "jpeg", "data": b""}, "not an image"),
        (decode_depth_message, make_image_fields(RGB, "rgb8"), "got 'rgb8'"),
        (
            decode_depth_message,
            {"format": "16UC1; compressedDepth png", "data": b""},
            "too short",
        ),
        (
            decode_depth_message,
            make_compressed_fields(GREY, "16UC1; jpeg compressed "),
            "use compressedDepth",
        ),
    ],
)
def test_invalid_message_error_names_cause(decode, fields, cause):
    with pytest.raises(TokenCutError, match=cause):
        decode(SimpleNamespace(**fields))


@given(
    st.sampled_from(["bayer_rggb8", "bayer_gbrg16", "nv12", "nv24", "yuyv", "bgra16", "32FC1"]),
    *[st.integers(0, 4)] * 2,
    st.integers(0, 33),
    st.integers(0, 200),
)
@settings(max_examples=400)
@example("bayer_gbrg16", 2, 1, 3, 6)
def test_arbitrary_sizes_are_decoded_or_rejected(encoding, height, width, step, length):
    fields = {"height": height, "width": width, "step": step, "is_bigendian": 0}
    with suppress(TokenCutError):
        pixels = decode_rgb(fields | {"encoding": encoding, "data": bytes(length)})
        assert pixels.shape == (height, width, 3)
