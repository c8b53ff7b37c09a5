"""Decoder for RVL, the lossless depth codec of Wilson (2017), as in compressed_depth_image_transport."""

import struct

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.structures.geometry import check_pixel_limit

_SIZE_HEADER = struct.Struct("<II")
_DAMAGED_MESSAGE = "the RVL depth image is damaged or truncated"


def decode_depth(data: memoryview) -> np.ndarray:
    """Decode `data` to a uint16 (H, W) depth image.

    The width and height are followed by runs. A run consists of a count of zeros, a count of
    non-zero pixels, and the zigzag-coded delta of each non-zero pixel.
    """
    if len(data) < _SIZE_HEADER.size:
        raise TokenCutError(_DAMAGED_MESSAGE)
    width, height = _SIZE_HEADER.unpack_from(data)
    check_pixel_limit(height, width)
    varints = _decode_varints(data[_SIZE_HEADER.size :])

    starts, position, pixel_count = [], 0, 0
    while pixel_count < height * width and position + 2 <= len(varints):
        zero_count, nonzero_count = varints[position : position + 2].tolist()
        starts.append(position)
        position += 2 + nonzero_count
        pixel_count += zero_count + nonzero_count
    if not pixel_count or pixel_count != height * width or position > len(varints):
        raise TokenCutError(_DAMAGED_MESSAGE)

    count_indices = np.add.outer(starts, [0, 1]).ravel()
    zigzag = np.delete(varints[:position], count_indices)
    has_depth = np.repeat(np.tile([False, True], len(starts)), varints[count_indices])
    depth = np.zeros(pixel_count, np.uint16)
    depth[has_depth] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    return depth.reshape(height, width)


def _decode_varints(data: memoryview) -> np.ndarray:
    """Decode variable-length integers: three bits per nibble, lowest first, and a continuation bit.

    Each little-endian 32-bit word stores its first nibble in the most significant bits.
    """
    octets = np.frombuffer(data, "<u4", len(data) // 4).astype(">u4").view(np.uint8)
    nibbles = np.stack([octets >> 4, octets & 15], axis=1).ravel()
    ends = np.flatnonzero(nibbles < 8)
    lengths = np.diff(ends, prepend=-1)
    if lengths.max(initial=0) > 11:  # more than 32 bits
        raise TokenCutError(_DAMAGED_MESSAGE)
    varints = nibbles[ends].astype(np.int64)
    for offset in range(1, lengths.max(initial=0)):
        longer = np.flatnonzero(lengths > offset)
        varints[longer] = varints[longer] << 3 | nibbles[ends[longer] - offset] & 7
    return varints
