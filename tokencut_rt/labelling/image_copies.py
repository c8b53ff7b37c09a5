"""Copies of the source images, in formats that trainers and annotation tools all decode alike.

A copy is never a link. Trainers rewrite images in place, which would modify a hard-linked source, and
Datumaro rejects symbolic links that point outside the dataset.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from tokencut_rt.io.decoding.scaling import PixelRange, PixelScaler
from tokencut_rt.io.sinks.atomic import replace_atomically
from tokencut_rt.io.sources.images import to_frame

_PORTABLE_SUFFIXES = {
    "JPEG": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "WEBP": (".webp",),
}
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".heic", ".heif", ".avif")
_PNG_BIT_DEPTH_OFFSET = 24
_FICLONE = 0x40049409  # from linux/fs.h; the fcntl module defines it from Python 3.12
COPY_SUFFIXES = tuple(suffix for group in _PORTABLE_SUFFIXES.values() for suffix in group)


def is_portable_image(path: Path) -> bool:
    """Return whether all loaders decode `path` as it was labelled: 8-bit, opaque and unrotated."""
    try:
        with path.open("rb") as file:
            header = file.read(_PNG_BIT_DEPTH_OFFSET + 1)
            with Image.open(file, formats=list(_PORTABLE_SUFFIXES)) as image:
                if image.format == "PNG" and header[_PNG_BIT_DEPTH_OFFSET] != 8:
                    return False
                return (
                    path.suffix.lower() in _PORTABLE_SUFFIXES.get(image.format or "", ())
                    and image.mode in ("RGB", "L")
                    and not image.has_transparency_data
                    and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
                )
    except (OSError, Image.DecompressionBombError):
        return False


def select_suffix(path: Path, is_portable: bool) -> str:
    suffix = path.suffix.lower()
    if is_portable:
        return suffix
    return ".jpg" if suffix in _LOSSY_SUFFIXES else ".png"


def copy_image(
    source: Path, target: Path, is_portable: bool, pixel_range: PixelRange | None
) -> None:
    """Copy or re-encode `source`. `target` gets its mtime, which marks the copy as unmodified."""
    status = source.stat()
    if is_portable:
        _clone_file(source, target)
    else:
        encode_image(to_frame(source, scaler=PixelScaler(pixel_range)).to_rgb(), target)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def encode_image(rgb: np.ndarray, path: Path) -> None:
    Image.fromarray(rgb).save(path, quality=95, subsampling=0, compress_level=1)


def break_hard_link(path: Path) -> None:
    """Replace the file at `path` with an independent copy if it is a hard link, as 0.2.0 created."""
    if path.lstat().st_nlink > 1:
        with replace_atomically(path) as temporary_path:
            copy_image(path, temporary_path, is_portable=True, pixel_range=None)


def _clone_file(source: Path, target: Path) -> None:
    """Copy `source`, as a copy-on-write reflink if the file system supports it."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), source.open("rb") as original, target.open("wb") as clone:
            fcntl.ioctl(clone, _FICLONE, original.fileno())
            return
    shutil.copyfile(source, target)
