"""Decoding of `sensor_msgs` images, from rclpy or from a bag."""

import io
import re
import struct
import zlib
from types import SimpleNamespace

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.io.decoding.image_files import decode_image
from tokencut_rt.io.ros import rvl
from tokencut_rt.io.ros.messages import ImageMessage
from tokencut_rt.io.ros.recovery import ZSTD_MAGIC, import_zstd
from tokencut_rt.runtime.structures.frame import BGR, GREY, RGB, Frame
from tokencut_rt.runtime.structures.geometry import check_pixel_limit

DecodedImage = Frame | np.ndarray
"""A `Frame` for uint8 pixels. Otherwise a grey or RGB array, which the caller scales."""

# The encodings are those of sensor_msgs/image_encodings.hpp.
_CHANNEL_COUNTS = {"mono": 1, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_TYPE_CODES = {
    "8U": "u1",
    "8S": "i1",
    "16U": "u2",
    "16S": "i2",
    "32S": "i4",
    "32F": "f4",
    "64F": "f8",
}
# OpenCV names a mosaic by its second row and column, and ROS by its first.
_BAYER = {"rggb": "BG", "bggr": "RG", "gbrg": "GR", "grbg": "GB"}
_PACKED_YUV = {"yuv422": "UYVY", "uyvy": "UYVY", "yuv422_yuy2": "YUY2", "yuyv": "YUY2"}
_PLANAR_YUV = ("nv12", "nv21", "nv24")
# (Y, U, V, 1) to RGB in limited-range BT.601, which OpenCV uses for the other YUV encodings.
_YUV_TO_RGB = np.array(
    [[1.164, 0, 1.596, -222.912], [1.164, -0.391, -0.813, 135.488], [1.164, 2.018, 0, -276.928]]
)
_DEPTH_ENCODINGS = ("16UC1", "mono16", "32FC1", "64FC1")
# compressed_depth_image_transport's ConfigHeader: a format, and two terms of inverse depth.
_DEPTH_HEADER = struct.Struct("<iff")
# zstd_image_transport's header: height, width, is_bigendian, step, and the length of the encoding.
_ZSTD_HEADER = struct.Struct("<IIBII")
_MAX_PIXEL_BYTES = 32  # four 64-bit channels


def decode_image_message(message: ImageMessage) -> DecodedImage:
    """Decode an `Image` or a `CompressedImage`. The result may be a view of `message.data`."""
    if _is_zstd(message):
        message = _decompress_zstd(message)
    if _is_compressed_depth(message):
        return _wrap_pixels(_decompress_depth(message)[:, :, None], GREY)
    if hasattr(message, "format"):
        return _decompress_image(message)
    encoding = message.encoding
    if encoding in _PACKED_YUV or encoding in _PLANAR_YUV:
        return Frame(_convert_yuv(message))
    pixels = _read_pixels(message)
    if encoding.startswith("bayer_"):
        return _wrap_pixels(_convert_bayer(pixels, encoding), RGB)
    # An untyped image is an OpenCV matrix, and so BGR.
    return _wrap_pixels(pixels, RGB if encoding.startswith("rgb") else BGR)


def get_image_size(image: DecodedImage) -> tuple[int, int]:
    """Return the height and width of `image`."""
    return image.size_hw if isinstance(image, Frame) else (image.shape[0], image.shape[1])


def is_depth(message: ImageMessage) -> bool:
    """Return whether `message` has a depth encoding."""
    return _is_compressed_depth(message) or _get_encoding(message) in _DEPTH_ENCODINGS


def decode_depth_message(message: ImageMessage) -> np.ndarray:
    """Decode a depth image to (H, W) uint16 millimetres or float metres, per REP 118."""
    if not is_depth(message):
        expected, actual = ", ".join(_DEPTH_ENCODINGS), _get_encoding(message)
        raise TokenCutError(f"depth encoding must be one of {expected}, got {actual!r}")
    if _is_compressed_depth(message):
        return _decompress_depth(message)
    if _is_zstd(message):
        message = _decompress_zstd(message)
    if hasattr(message, "format"):
        return _decode_16_bit_plane(memoryview(message.data))
    return _read_pixels(message)[:, :, 0]


def _get_encoding(message: ImageMessage) -> str:
    if _is_zstd(message):
        return _parse_zstd_header(message).encoding
    is_compressed = hasattr(message, "format")
    return message.format.partition(";")[0].strip() if is_compressed else message.encoding


def _is_compressed_depth(message: ImageMessage) -> bool:
    return "compressedDepth" in getattr(message, "format", "")


def _is_zstd(message: ImageMessage) -> bool:
    return getattr(message, "format", "") == "zstd"


def _parse_zstd_header(message: ImageMessage) -> ImageMessage:
    """Return the fields of the original `Image`, with its `data` still compressed."""
    data = memoryview(message.data)
    header = bytes(data[: _ZSTD_HEADER.size]).ljust(_ZSTD_HEADER.size, b"\0")
    height, width, is_bigendian, step, length = _ZSTD_HEADER.unpack(header)
    body = data[_ZSTD_HEADER.size :]
    fields = {"height": height, "width": width, "is_bigendian": is_bigendian, "step": step}
    encoding = bytes(body[:length][:64]).decode(errors="replace")
    return SimpleNamespace(**fields, encoding=encoding, data=body[length:])


def _decompress_zstd(message: ImageMessage) -> ImageMessage:
    """Return the original `Image`. Early versions of the transport use gzip, despite its name."""
    image = _parse_zstd_header(message)
    check_pixel_limit(image.height, image.width)
    max_length = 1 + image.height * (image.width * _MAX_PIXEL_BYTES + 1024)  # with row padding
    zstd = import_zstd() if image.data[:4] == ZSTD_MAGIC else None
    decompressor = zstd.ZstdDecompressor() if zstd else zlib.decompressobj(32 + zlib.MAX_WBITS)
    error_type = zstd.ZstdError if zstd else zlib.error
    try:
        image.data = decompressor.decompress(image.data, max_length)
    except error_type as error:
        raise TokenCutError(f"the zstd image is damaged: {error}") from None
    return image


def _wrap_pixels(pixels: np.ndarray, order: tuple[int, int, int]) -> DecodedImage:
    """Wrap `pixels` with channel `order`. A fourth channel is ignored: drivers use it as padding."""
    if pixels.dtype == np.uint8:
        return Frame(pixels, GREY if pixels.shape[2] == 1 else order)
    if pixels.dtype.kind == "f":  # ROS marks a missing reading by NaN or infinity
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    return pixels if pixels.shape[2] == 1 else pixels[:, :, list(order)]


def _read_pixels(message: ImageMessage) -> np.ndarray:
    """Return the pixels of a single-plane encoding as (H, W, C), in native byte order."""
    encoding = message.encoding
    if named := re.fullmatch(r"(mono|rgba?|bgra?|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)", encoding):
        type_code, channels = _TYPE_CODES[f"{named[2]}U"], _CHANNEL_COUNTS.get(named[1], 1)
    elif (untyped := re.fullmatch(r"(\d+[USF])C([134]?)", encoding)) and untyped[1] in _TYPE_CODES:
        type_code, channels = _TYPE_CODES[untyped[1]], int(untyped[2] or 1)
    else:
        raise TokenCutError(
            "encoding must be mono, RGB, BGR, Bayer, YUV, or untyped with 1, 3 or 4 channels, "
            f"got {encoding!r}"
        )
    dtype = np.dtype(type_code).newbyteorder(">" if message.is_bigendian else "<")
    pixels = _get_row_view(message, message.height, message.step, dtype, channels)
    return np.require(pixels, type_code, "A")  # an odd step leaves rows unaligned


def _get_row_view(
    message: ImageMessage, row_count: int, step: int, dtype: np.dtype, channels: int
) -> np.ndarray:
    """Return a view of `message.data` with shape (`row_count`, width, `channels`)."""
    height, width = message.height, message.width
    pixel_bytes = channels * dtype.itemsize
    if not (height and width) or step < width * pixel_bytes or len(message.data) < row_count * step:
        raise TokenCutError(
            f"data of {len(message.data)} bytes with step={message.step} is too short for "
            f"a {width} x {height} {message.encoding} image"
        )
    check_pixel_limit(height, width)
    strides = step, pixel_bytes, dtype.itemsize
    return np.ndarray((row_count, width, channels), dtype, message.data, strides=strides)


def _convert_bayer(mosaic: np.ndarray, encoding: str) -> np.ndarray:
    cv2, pattern = import_optional("cv2"), _BAYER[encoding.removeprefix("bayer_")[:4]]
    return cv2.cvtColor(mosaic, getattr(cv2, f"COLOR_Bayer{pattern}2RGB"))


def _convert_yuv(message: ImageMessage) -> np.ndarray:
    cv2, byte = import_optional("cv2"), np.dtype(np.uint8)
    encoding, height, width, step = message.encoding, message.height, message.width, message.step
    if (encoding != "nv24" and width % 2) or (encoding in ("nv12", "nv21") and height % 2):
        raise TokenCutError(f"{encoding} requires an even size, got {width} x {height}")
    if encoding in _PACKED_YUV:
        conversion = getattr(cv2, f"COLOR_YUV2RGB_{_PACKED_YUV[encoding]}")
        return cv2.cvtColor(_get_row_view(message, height, step, byte, 2), conversion)

    # The chroma plane follows the luma plane. Some drivers include it in `step`, so that the data
    # has height x step bytes as in every other encoding.
    row_count = 3 * height if encoding == "nv24" else 3 * height // 2
    if len(message.data) < row_count * step and height * step >= row_count * width:
        step = width
    planes = _get_row_view(message, row_count, step, byte, 1)
    if encoding != "nv24":
        return cv2.cvtColor(planes, getattr(cv2, f"COLOR_YUV2RGB_{encoding.upper()}"))
    chroma = np.ndarray((height, width, 2), byte, message.data, height * step, (2 * step, 2, 1))
    return cv2.transform(np.dstack([planes[:height], chroma]), _YUV_TO_RGB)


def _decompress_image(message: ImageMessage) -> DecodedImage:
    """Decode a `CompressedImage`, whose `format` is "ENCODING; CODEC compressed ORDER".

    ORDER is the channel order that was passed to OpenCV's encoder. OpenCV assumes BGR, so an RGB
    matrix is stored with red and blue swapped. Without ORDER, as for TIFF, that of ENCODING holds.
    """
    pixels, encoding = _decode_bytes(memoryview(message.data)), _get_encoding(message)
    is_mosaic = re.fullmatch(rf"bayer_({'|'.join(_BAYER)})(8|16)", encoding)
    if is_mosaic and pixels.shape[2] == 1 and pixels.dtype.kind == "u":
        return _wrap_pixels(_convert_bayer(pixels, encoding), RGB)
    order = message.format.partition("compressed")[2].strip() or encoding
    is_swapped = ";" in message.format and order.startswith("rgb")
    return _wrap_pixels(pixels, BGR if is_swapped else RGB)


def _decompress_depth(message: ImageMessage) -> np.ndarray:
    data = memoryview(message.data)
    if len(data) <= _DEPTH_HEADER.size:
        raise TokenCutError(f"data of {len(data)} bytes is too short for a compressedDepth image")
    _, scale, offset = _DEPTH_HEADER.unpack_from(data)
    unpack = rvl.decode_depth if "compressedDepth rvl" in message.format else _decode_16_bit_plane
    values = unpack(data[_DEPTH_HEADER.size :])
    if _get_encoding(message) != "32FC1":
        return values
    with np.errstate(divide="ignore", invalid="ignore"):
        metres = np.float32(scale) / (values - np.float32(offset))
    metres[values == 0] = np.nan
    return metres


def _decode_16_bit_plane(data: memoryview) -> np.ndarray:
    pixels = _decode_bytes(data)
    if pixels.dtype != np.uint16 or pixels.shape[2] != 1:
        raise TokenCutError("depth must be one 16-bit channel: use compressedDepth")
    return pixels[:, :, 0]


def _decode_bytes(data: memoryview) -> np.ndarray:
    """Decode without EXIF orientation, because the calibration refers to the sensor's rows."""
    return decode_image(io.BytesIO(data), upright=False)
