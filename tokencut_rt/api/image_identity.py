"""Cache keys for images."""

import os
from collections.abc import Hashable

import numpy as np
import xxhash

from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.result import to_host


def compute_image_identity(image: Frame | str | os.PathLike[str]) -> Hashable:
    """Return a hash of a frame's pixels, or a file's path, size and timestamps (None if missing)."""
    if isinstance(image, Frame):
        pixels = np.ascontiguousarray(to_host(image.pixels))
        return pixels.shape, image.channels, xxhash.xxh3_128_hexdigest(pixels.data)
    path = os.path.abspath(os.path.expanduser(image))
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
