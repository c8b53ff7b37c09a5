"""Cut-outs and overlays keep the input's transparency and colour space."""

import struct
from unittest import mock

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from tests.support.footage import render_frame
from tests.support.samples import call_cli
from tokencut_rt import TokenCut
from tokencut_rt.io import source_image
from tokencut_rt.io.source_image import read_source_image

RGB, MASK = render_frame(9)
ALPHA = np.where(MASK, np.uint8(255), np.uint8(0))
ALPHA[70:90] //= 3
RGBA = np.dstack([RGB, ALPHA])
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def create_linear_grey_profile():
    """Return `PROFILE` with its tags replaced by a linear tone curve, as a grey profile."""
    tags = struct.pack(">I4sII4s8x", 1, b"kTRC", 144, 12, b"curv")
    return struct.pack(">I", 156) + PROFILE[4:16] + b"GRAY" + PROFILE[20:128] + tags


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.heic"])
def test_transparency_and_profile_are_read(tmp_path, name):
    if name == "a.heic":
        heif = pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(RGBA))
        heif.info["icc_profile"] = PROFILE
        heif.save(tmp_path / name, quality=-1, enc_params={"preset": "ultrafast"})
    else:
        Image.fromarray(RGBA).save(tmp_path / name, icc_profile=PROFILE)
    source = read_source_image(tmp_path / name)
    assert source.icc_profile == PROFILE
    assert (source.pixels[:, :, 3] == ALPHA).all()


def test_transparency_is_read_from_deep_files_and_arrays(tmp_path):
    bgra = RGBA[:, :, [2, 1, 0, 3]]
    cv2.imwrite(str(tmp_path / "a.png"), bgra * np.uint16(257))
    for image, color in (
        (tmp_path / "a.png", "rgb"),
        (bgra, "bgr"),
        (Image.fromarray(RGBA), "rgb"),
    ):
        assert (read_source_image(image, color).pixels == RGBA).all()
    assert read_source_image(np.dstack([RGB, 0 * ALPHA])).pixels.shape == RGB.shape


@pytest.mark.parametrize(("length", "expected"), [(None, 188), (130, 128)])
def test_grey_profile_is_applied_unless_damaged(tmp_path, length, expected):
    profile = create_linear_grey_profile()[:length]
    Image.new("L", (8, 8), 128).save(tmp_path / "a.jpg", icc_profile=profile)
    source = read_source_image(tmp_path / "a.jpg")
    assert (source.icc_profile, *source.pixels[0, 0]) == (None, expected, expected, expected)


def test_detect_decodes_once_and_keeps_transparency_and_colour_space(tmp_path):
    Image.fromarray(RGBA).save(tmp_path / "a.png", icc_profile=PROFILE)
    (chunks := PngInfo()).add(b"gAMA", struct.pack(">I", 100_000))
    Image.fromarray(RGB).save(tmp_path / "b.png", pnginfo=chunks)
    options = (
        "--size",
        128,
        "--point",
        "80,55",
        "--out",
        tmp_path / "out",
        "--save",
        "overlay,cutout,crop",
    )
    with mock.patch.object(source_image, "decode_image", side_effect=AssertionError):
        assert call_cli("detect", tmp_path, *options).returncode == 0
    for name in ("a_overlay.jpg", "a_crop.png", "a_cutout.png"):
        assert Image.open(tmp_path / "out" / name).info["icc_profile"] == PROFILE
    assert Image.open(tmp_path / "out/b_cutout.png").info["gamma"] == 1
    written = np.asarray(Image.open(tmp_path / "out/a_cutout.png"))
    assert (written[:, :, 3] <= ALPHA).all()
    assert (written[80, 60:100] == RGBA[80, 60:100]).all()

    with TokenCut(size=128) as cut:
        cutout = cut(tmp_path / "a.png", point=(80, 55)).cutout(0)
        assert (cut(RGBA, point=(80, 55)).alpha(0) == written[:, :, 3]).all()
    assert (cutout.tobytes(), cutout.info["icc_profile"]) == (written.tobytes(), PROFILE)
