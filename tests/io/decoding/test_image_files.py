import io
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tests.support.samples import get_data_path, load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.io.decoding.depth_files import read_depth
from tokencut_rt.io.decoding.image_files import decode_frames, decode_image
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.resolve import find_image_files

RGB = load_photo("coffee", (48, 64))
pytestmark = pytest.mark.filterwarnings("ignore:Corrupt EXIF")  # Pillow, on a truncated TIFF
TEN_BITS = RGB.astype(np.uint16) * 4
# scikit-image's coffee photo, stored rotated, with an orientation tag that undoes the rotation.
HEIC = Path(__file__).with_name("coffee-turned.heic")


def compute_mean_error(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.ppm"])
def test_16_bit_colour_keeps_low_bits(tmp_path, name):
    cv2.imwrite(str(path := tmp_path / name), TEN_BITS[:, :, ::-1])
    np.testing.assert_array_equal(decode_image(io.BytesIO(path.read_bytes())), TEN_BITS)
    with Image.open(path) as opened:
        for image in (path, opened):
            np.testing.assert_array_equal(to_frame(image).to_rgb(), RGB)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(TokenCutError, match="truncated"):
        decode_image(path)


def test_16_bit_jpeg_2000_keeps_low_bits(tmp_path):
    cv2.imwrite(
        str(tmp_path / "a.jp2"),
        TEN_BITS[:, :, ::-1],
        [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000],
    )
    Image.fromarray(RGB).save(tmp_path / "8-bit.jp2")
    for name in ("a.jp2", "8-bit.jp2"):
        assert compute_mean_error(to_frame(tmp_path / name).to_rgb(), RGB) < 1


@pytest.mark.parametrize("photometric", ["rgb", "separated"])
def test_16_bit_tiff_is_refused_if_its_high_bytes_are_dark(tmp_path, photometric):
    def write_tiff(pixels):
        if photometric == "rgb":
            planes = pixels.transpose(2, 0, 1)
            tifffile.imwrite(
                path, planes, photometric="rgb", planarconfig="separate", compression="zlib"
            )
        else:
            tifffile.imwrite(
                path, np.dstack([pixels, 0 * pixels[:, :, 0]]), photometric=photometric
            )

    path = tmp_path / "a.tif"
    write_tiff(TEN_BITS)
    with pytest.raises(TokenCutError, match="save it"):
        decode_image(path)
    write_tiff(RGB * np.uint16(257))
    np.testing.assert_array_equal(decode_image(path), RGB if photometric == "rgb" else 255 - RGB)


def test_16_bit_colour_with_alpha_is_blended(tmp_path):
    alpha = np.where(RGB[:, :, 1] > 100, 65535, 0).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([TEN_BITS[:, :, ::-1], alpha]))
    blended = to_frame(tmp_path / "a.png").to_rgb()
    np.testing.assert_array_equal(blended, np.where(alpha[:, :, None], RGB, 255))


@pytest.mark.parametrize(
    "stored",
    [
        np.int16(TEN_BITS) - 500,
        np.float32(RGB / 255),
        np.int16(TEN_BITS[:, :, 1]) - 500,
        np.uint32(RGB[:, :, 1]) << 12,
        np.float32(RGB[:, :, 1]) + 273,
        np.float64(RGB[:, :, 1] / 255),
        TEN_BITS.astype(">u2"),
    ],
    ids=lambda stored: f"{stored.dtype} in {stored.ndim} axes",
)
def test_tiff_is_scaled_like_array(tmp_path, stored):
    photometric = "rgb" if stored.ndim == 3 else "minisblack"
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric=photometric)
    np.testing.assert_array_equal(to_frame(tmp_path / "a.tif").to_rgb(), to_frame(stored).to_rgb())


def test_planar_tiff_is_decoded_or_rejected(tmp_path):
    planes = (RGB * np.uint16(257)).transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    try:
        decoded_or_rejected = (to_frame(tmp_path / "a.tif").to_rgb() == RGB).all()
    except TokenCutError as error:  # an older Pillow, which would misread the file
        decoded_or_rejected = "separate colour planes" in str(error)
    assert decoded_or_rejected


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_applies_exif_orientation(tmp_path, orientation):
    image_8_bit = Image.fromarray(RGB)
    image_8_bit.getexif()[0x0112] = orientation
    chunk = b"eXIf" + image_8_bit.getexif().tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    png = cv2.imencode(".png", TEN_BITS[:, :, ::-1])[1].tobytes()
    (tmp_path / "a.png").write_bytes(png[:33] + chunk + png[33:])
    tifffile.imwrite(tmp_path / "a.tif", TEN_BITS, extratags=[(0x0112, "H", 1, orientation)])
    for name in ("a.png", "a.tif"):
        np.testing.assert_array_equal(
            to_frame(tmp_path / name).to_rgb(), ImageOps.exif_transpose(image_8_bit)
        )


def test_heic_is_decoded_upright(tmp_path):
    pytest.importorskip("pillow_heif")
    assert compute_mean_error(to_frame(HEIC).to_rgb(), RGB) < 5
    (tmp_path / "short.heic").write_bytes(HEIC.read_bytes()[:1200])
    with pytest.raises(TokenCutError, match="truncated"):
        decode_image(tmp_path / "short.heic")


def test_heic_without_its_extra_is_reported_with_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.HEIC").write_bytes(HEIC.read_bytes())
    (path,) = find_image_files(tmp_path)
    with pytest.raises(TokenCutError, match=r'pip install .*"\.\[heic\]"'):
        decode_image(path)
    (tmp_path / "clip.mp4").write_bytes(b"\0\0\0\x18ftypisom" + bytes(99))
    with pytest.raises(TokenCutError, match="for video"):
        decode_image(tmp_path / "clip.mp4")


@pytest.mark.parametrize("stored", [TEN_BITS, np.float32(RGB / 255), TEN_BITS[:, :, 0]])
def test_decode_frames_reads_every_16_bit_tiff_page(tmp_path, stored):
    pages = [np.roll(stored, shift, 1) for shift in range(5)]
    photometric = "rgb" if stored.ndim == 3 else "minisblack"
    tifffile.imwrite(tmp_path / "a.tif", np.stack(pages), photometric=photometric)
    decoded = [pixels.squeeze() for pixels, _ in decode_frames(tmp_path / "a.tif")]
    np.testing.assert_array_equal(decoded, pages)
    selected = [pixels for pixels, _ in decode_frames(tmp_path / "a.tif", lambda index: index == 3)]
    assert [pixels is not None for pixels in selected] == [False, False, False, True, False]
    np.testing.assert_array_equal(selected[3].squeeze(), pages[3])
    (tmp_path / "short.tif").write_bytes((tmp_path / "a.tif").read_bytes()[: 3 * stored.nbytes])
    with pytest.raises(TokenCutError, match="truncated"):
        list(decode_frames(tmp_path / "short.tif"))


def test_decode_image_warns_on_animation(tmp_path, caplog):
    first, second = Image.fromarray(RGB), Image.fromarray(255 - RGB)
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    np.testing.assert_array_equal(decode_image(tmp_path / "a.png"), RGB)
    assert "only its first frame" in caplog.text


@pytest.mark.parametrize(
    "name",
    ["grey-thermal.png", "grey-hot-pixel.png", "grey-signed.tif", "colour-few-bits.png", "colour-phone.heic"],
)  # fmt: skip
def test_regression_images_match_reference(name):
    if "heic" in name:
        pytest.importorskip("pillow_heif")
    directory = get_data_path("cases", "images")
    reference = to_frame(directory / ("clean-grey.png" if "grey" in name else "clean.png")).to_rgb()
    assert compute_mean_error(to_frame(directory / name).to_rgb(), reference) < (
        5 if "heic" in name else 0.5
    )


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm", "a.npy", "metres.tiff", "metres.npy"])
def test_read_depth_keeps_raw_values(tmp_path, name):
    depth = TEN_BITS[:, :, 0] + 400
    if "metres" in name:
        depth = np.where(depth > 500, depth / 1e3, np.nan).astype(np.float32)
    if name.endswith("npy"):
        np.save(tmp_path / name, depth[:, :, None])
    else:
        cv2.imwrite(str(tmp_path / name), depth)
    np.testing.assert_array_equal(read_depth(tmp_path / name), depth, strict=True)


def test_read_depth_rejects_non_depth_files(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "coloured.png")
    np.save(tmp_path / "cloud.npy", np.arange(48.0).reshape(4, 4, 3))
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    causes = {"coloured.png": "16-bit or float", "cloud.npy": "point cloud", "pickle.npy": "not an array", "missing.npy": "No such file"}  # fmt: skip
    for name, cause in causes.items():
        with pytest.raises(TokenCutError, match=f"{name}.*{cause}"):
            read_depth(tmp_path / name)
