"""The fields of ROS camera messages, encoded as drivers and image_transport encode them."""

import gzip
import struct
from fractions import Fraction

import cv2
import numpy as np
import pytest

from tokencut_rt.io.ros.recovery import import_zstd


def make_image_fields(pixels, encoding, padding=0):
    rows = np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1)
    rows = np.pad(rows, ((0, 0), (0, padding)))
    return {
        "height": len(pixels),
        "width": pixels.shape[1],
        "step": rows.shape[1],
        "encoding": encoding,
        "is_bigendian": int(pixels.dtype.byteorder == ">"),
        "data": rows.ravel(),
    }


def make_compressed_fields(matrix, format):
    suffix = next(f".{codec}" for codec in ("jpeg", "png", "tiff") if codec in format)
    return {"format": format, "data": cv2.imencode(suffix, matrix)[1].ravel()}


def make_compressed_depth_fields(depth, codec):
    """Encode uint16 directly, and float32 as inverse depth with the default range of 10 m."""
    scale, encoding = 100.0 * 101.0, "32FC1" if depth.dtype.kind == "f" else "16UC1"
    offset = 1 - scale / 10
    if encoding == "32FC1":
        depth = np.where(depth < 10, scale / depth + offset, 0).astype(np.uint16)
    body = encode_rvl(depth) if codec == "rvl" else cv2.imencode(".png", depth)[1].tobytes()
    return {
        "format": f"{encoding}; compressedDepth {codec}".strip(),
        "data": np.frombuffer(struct.pack("<iff", 0, scale, offset) + body, np.uint8),
    }


def make_zstd_fields(image, codec="zstd"):
    """Compress the fields of an `Image` as zstd_image_transport does. Early versions use gzip."""
    if codec == "zstd":
        pytest.importorskip("rosbags")
    sizes = [image[name] for name in ("height", "width", "is_bigendian", "step")]
    header = struct.pack("<IIBII", *sizes, len(image["encoding"])) + image["encoding"].encode()
    body = (gzip if codec == "gzip" else import_zstd()).compress(image["data"].tobytes())
    return {"format": "zstd", "data": np.frombuffer(header + body, np.uint8)}


def encode_rvl(depth):
    values, numbers, previous = depth.ravel().tolist(), [], 0
    while values:
        zero_count = next((i for i, value in enumerate(values) if value), len(values))
        end = values.index(0, zero_count) if 0 in values[zero_count:] else len(values)
        numbers += [zero_count, end - zero_count]
        for value in values[zero_count:end]:
            step, previous = value - previous, value
            numbers.append(2 * step if step >= 0 else -2 * step - 1)
        values = values[end:]
    digits = ""
    for number in numbers:
        *low, high = (int(digit) for digit in reversed(f"{number:o}"))
        digits += "".join(f"{digit + 8:x}" for digit in low) + str(high)
    words = np.frombuffer(bytes.fromhex(digits + "0" * (-len(digits) % 8)), ">u4")
    return struct.pack("<II", *depth.shape[::-1]) + words.astype("<u4").tobytes()


def encode_video_packets(frames, codec="libx264", **options):
    """Return (frame index, packet bytes) pairs in decoding order."""
    av = pytest.importorskip("av")
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = frames[0].shape[:2]
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 10)
    encoder.options = {"crf": "10", "bf": "0", **options}
    packets = []
    for index, rgb in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
        frame.pts = index
        packets += encoder.encode(frame)
    return [(p.pts, np.frombuffer(bytes(p), np.uint8)) for p in packets + encoder.encode()]


def make_camera_info_fields(size_hw, raw, rectified=None, distortion=(), model="plumb_bob"):
    """`raw` and `rectified` are (fx, fy, cx, cy)."""

    def make_matrix(fx, fy, cx, cy):
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], float)

    return {
        "height": size_hw[0],
        "width": size_hw[1],
        "distortion_model": model,
        "d": np.array(distortion, float),
        "k": make_matrix(*raw).ravel(),
        "r": np.eye(3).ravel(),
        "p": np.pad(make_matrix(*rectified or raw), ((0, 0), (0, 1))).ravel(),
        "binning_x": 0,
        "binning_y": 0,
    }
