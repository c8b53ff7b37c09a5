"""Reader for an input image with its transparency and its colour space, for cut-outs and overlays."""

import io
import logging
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.image_files import decode_image, read_header
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.scaling import PixelRange, PixelScaler
from tokencut_rt.io.sources.images import decode_file, get_image_name, is_path, to_frame
from tokencut_rt.io.sources.locations import classify_source
from tokencut_rt.runtime.settings import PathLike
from tokencut_rt.runtime.structures.source_image import SourceImage

log = logging.getLogger(__name__)

_MAX_CACHED_BYTES = 1 << 29
_ICC_COLOUR_SPACE = slice(16, 20)
_PNG_FIXED_POINT = 100_000
_SRGB_PRIMARIES = (1, 2)  # ITU-T H.273's codes for BT.709 and for unspecified
_SRGB_TRANSFER, _UNSPECIFIED_TRANSFER = 13, 2


class DecodedFileCache:
    """Keeps the pixels of `files` from inference until output, so that each is decoded only once."""

    def __init__(self, files: Sequence[Path], pixel_range: PixelRange | None) -> None:
        self._paths = {str(path): path for path in files}
        self._pixel_range = pixel_range
        self._pixels: dict[Path, np.ndarray] = {}
        self._first_file = threading.Thread(target=self._preload_files, args=[files[:1]])
        self._first_file.start()  # decodes while the engine is loading

    def wrap_image(self, image: Path | LazyFrame) -> Path | LazyFrame:
        """Return `image`, or a frame that caches its pixels if it is one of the files."""
        if not (path := self._get_path(image)):
            return image
        load = partial(self._load_file, path)
        if isinstance(image, LazyFrame):
            return replace(image, load=load)
        return LazyFrame(get_image_name(image) or "", 0, load)

    def pop_source_image(self, image: Path | LazyFrame) -> Callable[[], SourceImage]:
        """Evict the unwrapped `image`, and return a function that reads it with any cached pixels."""
        path = self._get_path(image)
        if path is None or (pixels := self._pixels.pop(path, None)) is None:
            return partial(read_source_image, path or image, "rgb", self._pixel_range)
        return lambda: _describe_file(path, PixelScaler(self._pixel_range)(pixels))

    def _get_path(self, image: Path | LazyFrame) -> Path | None:
        return self._paths.get(image.name if isinstance(image, LazyFrame) else str(image))

    def _preload_files(self, paths: Sequence[Path]) -> None:
        with suppress(TokenCutError):  # `_load_file` raises it again
            self._pixels.update((path, decode_file(path)) for path in paths)

    def _load_file(self, path: Path) -> np.ndarray:
        self._first_file.join()
        if (pixels := self._pixels.get(path)) is None:
            pixels = decode_file(path)
            if sum(a.nbytes for a in [*self._pixels.values(), pixels]) <= _MAX_CACHED_BYTES:
                self._pixels[path] = pixels
        return pixels


def read_source_image(
    image: object, color: str = "rgb", pixel_range: PixelRange | None = None
) -> SourceImage:
    """Read any `image` that `to_frame` accepts. Grey and CMYK profiles are applied, giving sRGB."""
    scaler = PixelScaler(pixel_range)
    if is_path(image):
        path = classify_source(image).location
        return _describe_file(path, scaler(decode_image(path)))
    if isinstance(image, Image.Image):
        return _attach_colour_space(scaler(decode_image(image)), image)
    # A constant fourth channel is padding.
    if isinstance(image, np.ndarray) and image.shape[2:] == (4,) and np.ptp(image[:, :, 3]):
        return SourceImage(scaler(image)[:, :, [2, 1, 0, 3] if color == "bgr" else slice(None)])
    return SourceImage(to_frame(image, color, scaler).to_rgb())


def _describe_file(path: PathLike, pixels: np.ndarray) -> SourceImage:
    with read_header(path) as header:
        return _attach_colour_space(pixels, header) if header else SourceImage(_to_rgba(pixels))


def _to_rgba(pixels: np.ndarray) -> np.ndarray:
    """Return a decoded file's `pixels` as RGBA if they have transparency, and otherwise as RGB."""
    has_alpha = pixels.shape[2] == 4 and pixels[:, :, 3].min() < 255 and pixels[:, :, 3].any()
    return pixels if has_alpha else to_frame(pixels).to_rgb()


def _attach_colour_space(pixels: np.ndarray, image: Image.Image) -> SourceImage:
    pixels, profile = _to_rgba(pixels), image.info.get("icc_profile")
    if not isinstance(profile, bytes) or not profile:
        return SourceImage(pixels, png_chunks=_describe_colour_space(image))
    if profile[_ICC_COLOUR_SPACE] == b"RGB ":
        return SourceImage(pixels, profile)
    if image.mode == "CMYK":
        original = ImageOps.exif_transpose(image) or image
    elif Image.getmodebase(image.mode) == "L" or profile[_ICC_COLOUR_SPACE] == b"GRAY":
        original = Image.fromarray(pixels[:, :, 0])
    else:
        return SourceImage(pixels)
    from PIL import ImageCms

    try:
        profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(original, *profiles, outputMode="RGB")
    except ImageCms.PyCMSError as error:
        log.warning("the image's ICC profile is ignored: %s", error)
        return SourceImage(pixels)
    return SourceImage(np.dstack([np.asarray(converted), pixels[:, :, 3:]]))


def _describe_colour_space(image: Image.Image) -> tuple[tuple[bytes, bytes], ...]:
    """Return the PNG chunks for a PNG's gamma and primaries, or for a HEIC's code points."""
    info, chunks = image.info, []
    if image.format == "PNG" and "srgb" not in info:
        for chunk_type, key in ((b"gAMA", "gamma"), (b"cHRM", "chromaticity")):
            values = [round(value * _PNG_FIXED_POINT) for value in np.ravel(info.get(key, ()))]
            if values:
                chunks.append((chunk_type, struct.pack(f">{len(values)}I", *values)))
    if (codes := info.get("nclx_profile")) and codes["color_primaries"] not in _SRGB_PRIMARIES:
        transfer = codes["transfer_characteristics"]
        transfer = _SRGB_TRANSFER if transfer == _UNSPECIFIED_TRANSFER else transfer
        chunks.append((b"cICP", bytes([codes["color_primaries"], transfer, 0, 1])))
    return tuple(chunks)
