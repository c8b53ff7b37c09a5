"""Reader for depth files."""

import os
import re

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.io.decoding.image_files import decode_image
from tokencut_rt.io.redaction import redact_source
from tokencut_rt.runtime.structures.geometry import check_pixel_limit
from tokencut_rt.runtime.structures.result import add_error_source

# In order of preference: a render's depth pass, any channel of a depth layer, and grey or colour.
_EXR_CHANNEL_PATTERNS = r"(.*depth.*\.)?z", r".*depth[^.]*(\.[^a])?", r"[rgbyv]"


def read_depth(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a 16-bit or float image, or an .npy file, as an (H, W) array of unscaled values."""
    path = os.path.expanduser(path)
    readers = {".npy": _read_array, ".exr": _read_exr, ".pfm": _read_pfm}
    try:
        return _to_single_channel(readers.get(path[-4:].lower(), decode_image)(path))
    except OSError as error:
        raise TokenCutError(f"{redact_source(path)}: {error.strerror}") from None
    except TokenCutError as error:
        raise add_error_source(redact_source(path), error) from None


def _read_array(path: str) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")  # the size is checked before reading
    except ValueError as error:
        raise TokenCutError(f"not an array: {error}") from None


def _read_exr(path: str) -> np.ndarray:
    """Return the depth channels as (H, W, C), over the display window."""
    exr = import_optional("OpenEXR")  # OpenCV's wheels omit or disable this codec
    open(path, "rb").close()  # OpenEXR does not report why a file cannot be opened
    try:
        header = exr.File(path, header_only=True).header()
        windows = np.array([header["dataWindow"], header["displayWindow"]], np.int64)
        for width, height in (windows[:, 1] - windows[:, 0] + 1).tolist():
            check_pixel_limit(height, width)
        parts = exr.File(path, separate_channels=True).parts
        channels = {name: item.pixels for part in parts for name, item in part.channels.items()}
    except (RuntimeError, ValueError):
        channels = {}
    if not channels:
        raise TokenCutError("the EXR file is damaged or truncated")
    groups = (
        [name for name in channels if re.fullmatch(pattern, name.lower())]
        for pattern in _EXR_CHANNEL_PATTERNS
    )
    names = next(filter(None, groups), list(channels))
    if len(names) > 3 or len({channels[name].shape for name in names}) > 1:
        raise TokenCutError(f"expected a channel named Z or depth, got {', '.join(channels)}")
    pixels = np.dstack([channels[name] for name in names])
    # The data window may be smaller than the image, or exceed it.
    (left, top), (right, bottom) = windows[0, 0] - windows[1, 0], windows[1, 1] - windows[0, 1]
    pixels = pixels[max(0, -top) : min(0, bottom) or None, max(0, -left) : min(0, right) or None]
    return np.pad(pixels, np.maximum(0, [(top, bottom), (left, right), (0, 0)]))


def _read_pfm(path: str) -> np.ndarray:
    cv2 = import_optional("cv2")  # Pillow reads only the grey variant
    open(path, "rb").close()
    try:
        pixels = cv2.imread(path, cv2.IMREAD_UNCHANGED)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise TokenCutError("the PFM file is damaged or truncated")
    return pixels


def _to_single_channel(depth: np.ndarray) -> np.ndarray:
    if depth.dtype.kind not in "uif" or depth.dtype.itemsize == 1:
        raise TokenCutError(f"depth must be raw 16-bit or float measurements, got {depth.dtype}")
    if depth.ndim == 3 and depth.shape[0] == 1 and depth.shape[2] > 4:
        depth = depth[0]
    if depth.ndim != 2 and (depth.ndim != 3 or not 1 <= depth.shape[2] <= 4):
        raise TokenCutError(f"depth must have shape (H, W), got {depth.shape}")
    check_pixel_limit(*depth.shape[:2])
    if depth.ndim == 3:
        depth = _merge_colour_channels(depth[:, :, :3])
    # Pillow widens some 16-bit files to 32 bits.
    if depth.dtype.kind == "i" and depth.size and 0 <= depth.min() <= depth.max() < 1 << 16:
        return np.array(depth, np.uint16)
    return np.array(depth, depth.dtype.newbyteorder("="))


def _merge_colour_channels(pixels: np.ndarray) -> np.ndarray:
    """Return the depth that a renderer stored in one channel of (H, W, C) `pixels`, or in all."""
    channels = np.moveaxis(pixels, 2, 0)
    first, *others = [channel for channel in channels if channel.any()] or [channels[0]]
    if not all(np.array_equal(first, other, equal_nan=True) for other in others):
        raise TokenCutError(
            f"depth has {len(channels)} different channels, like a colourised depth image or a "
            "point cloud: expected one distance for each pixel"
        )
    return first
