"""Calibration files: int8 activation ranges, from a user's images or shipped with the package."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from tokencut_rt.models.cache import Cache

FORMAT_VERSION = 1
Fingerprint = list[float]
_ENTRY_NAME = "calibration.safetensors"
_SHIPPED_DIRECTORY = Path(__file__).with_name("calibrations")


def store_calibration(
    cache: Cache,
    digest: str,
    fingerprint: Fingerprint,
    ranges: dict[str, np.ndarray],
    image_count: int,
) -> Path:
    """Store `ranges` in `cache` for the weights with this `digest`, replacing any earlier ones."""
    metadata = {"format": FORMAT_VERSION, "fingerprint": fingerprint, "images": image_count}
    data = save(ranges, {"calibration": json.dumps(metadata)})
    return cache.replace_entry(_ENTRY_NAME, digest, lambda path: path.write_bytes(data))


def find_calibration(
    cache: Cache, digest: str, matches: Callable[[Fingerprint], bool]
) -> Path | None:
    """Find the calibration of the weights with this `digest`, or return None.

    The search order is the exported directory, the cache, and the shipped calibrations whose
    fingerprint `matches`.
    """
    if entry := cache.find_entry(_ENTRY_NAME, digest, prefer_export=True):
        cache.used_entries.add(entry)
        return entry
    for path in _SHIPPED_DIRECTORY.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            if matches(json.loads(file.metadata()["calibration"])["fingerprint"]):
                return path
    return None
