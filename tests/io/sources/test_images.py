import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support.samples import get_data_path, load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.resolve import find_image_files

RGB = load_photo("coffee", (48, 64))
GREY = RGB[:, :, 1]


def load_rgb(image, color="rgb"):
    return to_frame(image, color).to_rgb()


def compute_mean_error(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize(
    ("array", "color"),
    [
        (RGB[:, :, ::-1], "bgr"),
        (RGB[:, :, ::-1].copy()[:, :, ::-1], "rgb"),
        (np.asfortranarray(RGB), "rgb"),
        (RGB.repeat(2, 1)[:, ::2], "rgb"),
        (np.dstack([RGB, np.full_like(GREY, 255)]), "rgb"),
        (np.dstack([RGB[:, :, ::-1], np.zeros_like(GREY)]), "bgr"),
        (RGB / 255, "rgb"),
        (RGB.astype(np.float32), "rgb"),
        (RGB.astype(np.int64), "rgb"),
        (RGB.astype(np.uint16)[:, :, ::-1] * 4, "bgr"),
        ((RGB.astype(np.uint16) * 257).astype(">u2"), "rgb"),
        (Image.fromarray(RGB), "bgr"),
    ],
)
def test_equivalent_array_layouts_decode_equally(array, color):
    np.testing.assert_array_equal(load_rgb(array, color), RGB)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (RGB.transpose(2, 0, 1), "channels-first"),
        (RGB[None], "batch"),
        (RGB[:, :, :2], "shape"),
        (RGB[:0], "empty"),
        (np.where(RGB > 200, np.nan, 0.5), "NaN"),
        (RGB > 100, "integers or floats"),
        (None, "NoneType"),
        (np.broadcast_to(np.float32(0), (10_000, 10_000)), "80 megapixels"),
    ],
)
def test_invalid_array_error_names_cause(array, cause):
    with pytest.raises(TokenCutError, match=cause):
        to_frame(array)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.JPG", "CMYK"),
        ("b.png", "P"),
        ("c.webp", "RGBA"),
        ("dög 犬.tiff", "CMYK"),
        ("e.bmp", "RGB"),
        ("f.gif", "RGB"),
    ],
)
def test_file_formats_and_modes_are_decoded(tmp_path, name, mode):
    image = Image.fromarray(RGB)
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name, quality=98)
    assert compute_mean_error(load_rgb(tmp_path / name), RGB) < 4


@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
@pytest.mark.parametrize("name", ["grey16.png", "grey16.tiff"])
def test_16_bit_grey_is_scaled(tmp_path, name, white):
    Image.fromarray(np.rint(GREY * (white / 255)).astype(np.uint16)).save(tmp_path / name)
    np.testing.assert_array_equal(load_rgb(tmp_path / name), np.dstack([GREY] * 3))


def test_transparency_is_blended_over_white(tmp_path):
    rgba = np.dstack([RGB, np.where(GREY > 100, 255, 0).astype(np.uint8)])
    Image.fromarray(rgba).save(tmp_path / "a.png")
    for image in (rgba, tmp_path / "a.png"):
        np.testing.assert_array_equal(load_rgb(image), np.where(rgba[:, :, 3:], RGB, 255))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_exif_orientation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / name, exif=exif, quality=98)
    assert compute_mean_error(load_rgb(tmp_path / name), RGB) < 4
    with Image.open(tmp_path / name) as opened:
        assert compute_mean_error(load_rgb(opened), RGB) < 4


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.bmp"])
def test_truncated_file_is_rejected(tmp_path, name):
    Image.fromarray(RGB).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(TokenCutError, match="truncated"):
        to_frame(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 60_000])
def test_oversized_file_is_rejected_from_header(tmp_path, side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = (
        struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(TokenCutError, match="80 megapixels"):
        to_frame(tmp_path / "huge.png")


def test_format_collection_is_decoded():
    frames = {
        path.name: load_rgb(path) for path in find_image_files(get_data_path("data", "formats"))
    }
    assert len(frames) == 175
    for orientation in range(2, 9):
        assert (
            compute_mean_error(frames[f"Landscape_{orientation}.jpg"], frames["Landscape_1.jpg"])
            < 10
        )
    assert compute_mean_error(frames["hopper_orientation_6.webp"], frames["hopper.webp"]) < 10
    assert 64 < frames["basn0g16.png"].mean() < 192
