"""Decoding of image files and PIL images to arrays, at their native bit depth."""

import logging
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.runtime.settings import PathLike
from tokencut_rt.runtime.structures.geometry import MAX_PIXELS, check_pixel_limit

log = logging.getLogger(__name__)

# The formats are listed because Pillow would otherwise run Ghostscript on an EPS file.
_FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000"]
if tuple(map(int, Image.__version__.split(".")[:2])) >= (11, 3):
    _FORMATS.append("AVIF")
# Additional images in a JPEG or HEIC file are previews, gain maps or depth maps, not frames.
_SEQUENCE_FORMATS = ("GIF", "PNG", "WEBP", "TIFF", "AVIF")
_HEIF_BRANDS = b"heic heix heim heis hevc hevx hevm hevs mif1 msf1".split()
_STRIP_PIXELS = 1 << 21
_BIG_TIFF_VERSION = 43  # BigTIFF has a longer header
_JPEG2000_SIZ_MARKER = b"\xff\x4f\xff\x51"  # the start of a codestream, and its size segment
_JPEG2000_DEPTH_OFFSET = 42  # from that marker to the first component's bit depth minus 1
_JPEG2000_HEADER_BYTES = 1 << 20
_MAX_14_BIT_HIGH_BYTE = 63
_Tag = ExifTags.Base
_TiffTags = TiffImagePlugin.ImageFileDirectory_v2


def decode_image(source: PathLike | IO[bytes] | Image.Image, upright: bool = True) -> np.ndarray:
    """Decode a path, a binary file or a PIL image to (H, W, C) grey, RGB or RGBA, unscaled.

    If `upright`, the EXIF orientation is applied.
    """
    with _translate_errors():
        if isinstance(source, Image.Image):
            return _to_array(source, upright)
        file = _open_file(source) if isinstance(source, str | os.PathLike) else source
        with nullcontext() if file is source else file:
            image = _parse_header(file)
            if image is None:
                return _decode_tiff_page(file, next(_iter_tiff_pages(file)))
            with image:
                if file is not source and _is_sequence(image):
                    log.warning("%s: only its first frame is read; `video` reads all", source)
                return _to_array(image, upright, in_place=True)


def decode_frames(
    path: PathLike, is_selected: Callable[[int], bool] = lambda index: True
) -> Iterator[tuple[np.ndarray | None, float | None]]:
    """Yield each frame of an animation or TIFF stack, and its duration in seconds if stored.

    A frame whose index `is_selected` rejects is not converted, and is yielded as None.
    """
    with _translate_errors(), _open_file(path) as file:
        image = _parse_header(file)
        if image is None:
            for index, tags in enumerate(_iter_tiff_pages(file)):
                yield _decode_tiff_page(file, tags) if is_selected(index) else None, None
            return
        with image:
            if not _is_sequence(image):
                yield _to_array(image, upright=True, in_place=True), None
                return
            pages = enumerate(ImageSequence.Iterator(image))
            for index, frame in enumerate(f for i, f in pages if not _is_preview(f, i)):
                pixels = _to_array(frame, upright=True) if is_selected(index) else None
                if frame.format in ("WEBP", "AVIF"):
                    frame.load()  # sets the duration
                yield pixels, frame.info.get("duration", 0) / 1e3 or None


@contextmanager
def open_image(path: PathLike) -> Iterator[Image.Image]:
    """Open `path` as a PIL image. Decoder errors inside the block become `TokenCutError`."""
    with read_header(path) as image:
        if image is None:
            raise TokenCutError("the TIFF is damaged, or its sample type is unsupported")
        check_pixel_limit(image.height, image.width)
        yield image


@contextmanager
def read_header(path: PathLike) -> Iterator[Image.Image | None]:
    """Open `path` as `open_image` does, but yield None for a TIFF that only OpenCV decodes."""
    with _translate_errors(), _open_file(path) as file:
        image = _parse_header(file)
        with image or nullcontext():
            yield image


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert any decoder exception to a `TokenCutError` that names the cause."""
    try:
        yield
    except TokenCutError:
        raise
    except Image.DecompressionBombError as error:
        raise TokenCutError(f"the image exceeds {MAX_PIXELS // 10**6} megapixels") from error
    except MemoryError:
        raise TokenCutError("not enough memory to decode the image") from None
    except Exception as error:  # the parsers raise many exception types for damaged files
        if reason := getattr(error, "strerror", None):
            raise TokenCutError(reason) from None  # unchained: the path may contain a password
        raise TokenCutError(f"the image is damaged or truncated: {error}") from error


def _open_file(path: PathLike) -> IO[bytes]:
    if os.path.islink(path) and not os.path.exists(path):
        raise TokenCutError(f"broken symbolic link to {os.readlink(path)}")
    if os.path.isdir(path):
        os.scandir(path).close()  # raises if the directory is unreadable
        raise TokenCutError("expected an image file, got a directory; use `map`")
    return open(path, "rb")


def _parse_header(file: IO[bytes]) -> Image.Image | None:
    """Parse the image header. Return None for a TIFF whose sample type Pillow does not support."""
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
    header = file.read(12)
    file.seek(0)
    if header[:4] in TiffImagePlugin.PREFIXES:
        return None
    if header[4:8] == b"ftyp" and header[8:] in _HEIF_BRANDS:
        # The plugin is not registered, so Pillow's global state is unchanged.
        return import_optional("pillow_heif", "heic").HeifImageFile(file)
    names = ", ".join([*_FORMATS, "HEIC"])
    raise TokenCutError(f"not an image in a supported format ({names}); for video, use `video`")


def _is_sequence(image: Image.Image) -> bool:
    return image.format in _SEQUENCE_FORMATS and getattr(image, "is_animated", False)


def _is_preview(frame: Image.Image, index: int) -> bool:
    if isinstance(frame, TiffImagePlugin.TiffImageFile):
        return bool(frame.tag_v2.get(_Tag.NewSubfileType, 0) & 1)  # a reduced-resolution copy
    return index == 0 and frame.info.get("default_image", False)  # an APNG's fallback image


def _to_array(image: Image.Image, upright: bool, in_place: bool = False) -> np.ndarray:
    check_pixel_limit(image.height, image.width)
    if _is_16_bit_colour(image):
        return _decode_16_bit_colour(image, upright)
    _check_high_bytes(image)
    if upright and in_place:
        ImageOps.exif_transpose(image, in_place=True)
    elif upright:
        image = ImageOps.exif_transpose(image) or image
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's conversion clips these at 255
        return np.atleast_3d(np.asarray(image))
    if image.has_transparency_data:
        return _convert_mode(image, "RGBA")
    return _convert_mode(image, "L" if image.mode in ("1", "L") else "RGB")


def _convert_mode(image: Image.Image, mode: str) -> np.ndarray:
    """Convert `image` to `mode` in strips, because a full conversion allocates three more copies."""
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    strip_rows = max(1, _STRIP_PIXELS // max(1, image.width))
    for top in range(0, image.height, strip_rows):
        strip = image
        if strip_rows < image.height:
            strip = image.crop((0, top, image.width, min(top + strip_rows, image.height)))
        converted = strip if strip.mode == mode else strip.convert(mode)
        pixels[top : top + strip_rows] = np.atleast_3d(np.asarray(converted))
    return pixels


def _is_16_bit_colour(image: Any) -> bool:
    """Return whether an unloaded image has 16-bit colour, which Pillow truncates to 8 bits."""
    if image.mode not in ("RGB", "RGBA") or not getattr(image, "tile", None):
        return False
    arguments = image.tile[0][3]
    if image.format == "PPM":
        return arguments[-1] == 65535  # Pillow scales correctly by any other maximum
    if image.format == "JPEG2000":
        image.fp.seek(0)
        _, _, segment = image.fp.read(_JPEG2000_HEADER_BYTES).partition(_JPEG2000_SIZ_MARKER)
        return segment[_JPEG2000_DEPTH_OFFSET - len(_JPEG2000_SIZ_MARKER) :][:1] == bytes([15])
    if image.format == "TIFF":
        # Older Pillow versions treat such planes as 8-bit. `_decode_with_opencv` rejects them.
        read_by_pillow = _is_planar(image.tag_v2) and ";16" in arguments[0]
        return max(image.tag_v2[_Tag.BitsPerSample]) > 8 and not read_by_pillow
    return image.format == "PNG" and ";16" in arguments and not image.is_animated


def _check_high_bytes(image: Image.Image) -> None:
    """Raise if Pillow reads only the high bytes of 16-bit colour, and that makes the image dark."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.tell() or len(image.getbands()) < 3 or ";16" not in str(tiles[0][3]):
        return
    if image.format in ("PNG", "TIFF") and np.max(image.getextrema()[:3]) <= _MAX_14_BIT_HIGH_BYTE:
        raise TokenCutError(
            "the image uses at most 14 of its 16 bits, whose low bits cannot be read from an "
            "animated PNG or from a planar or CMYK TIFF: save it as a plain 16-bit RGB PNG or TIFF"
        )


def _is_planar(tags: _TiffTags) -> bool:
    """Return whether a TIFF has separate colour planes, which OpenCV misreads above 8 bits."""
    return tags.get(_Tag.PlanarConfiguration) == 2 and tags.get(_Tag.SamplesPerPixel, 1) > 1


def _decode_16_bit_colour(image: Any, upright: bool) -> np.ndarray:
    pixels = _decode_with_opencv(image.fp, getattr(image, "tag_v2", None))
    if pixels is None:
        raise TokenCutError("the image is damaged or truncated")
    # OpenCV orients a TIFF itself. Pillow would decode a PNG again to find a trailing EXIF chunk.
    if upright and image.format == "PNG" and "exif" in image.info:
        return _apply_orientation(pixels, image.getexif().get(_Tag.Orientation, 1))
    return pixels


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF `orientation` from 1 to 8 to `pixels`."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def _iter_tiff_pages(file: IO[bytes]) -> Iterator[_TiffTags]:
    """Yield each page's tags for a TIFF with signed or float colour, or with 64-bit samples."""
    header = file.read(8)
    if header[2] == _BIG_TIFF_VERSION:
        header += file.read(8)
    tags = _TiffTags(header)
    visited: set[int] = set()
    while tags.next or not visited:
        if tags.next in visited:  # a cycle, or a page that could not be parsed
            raise TokenCutError("the TIFF is damaged or truncated")
        visited.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        yield tags


def _decode_tiff_page(file: IO[bytes], tags: _TiffTags) -> np.ndarray:
    check_pixel_limit(tags.get(_Tag.ImageLength, 0), tags.get(_Tag.ImageWidth, 0))
    pixels = _decode_with_opencv(file, tags)
    if pixels is None:
        raise TokenCutError("the TIFF is damaged, truncated or of an unsupported sample type")
    return pixels


def _decode_with_opencv(file: IO[bytes], tiff_page: _TiffTags | None) -> np.ndarray | None:
    """Decode `file`, or return None. For a TIFF, `tiff_page` has the tags of the page to decode."""
    if tiff_page is not None and _is_planar(tiff_page):
        raise TokenCutError("the TIFF has separate colour planes: save it with interleaved samples")
    cv2 = import_optional("cv2")
    # The file is memory-mapped, so that decoding one page does not read the entire stack.
    content: bytearray | mmap.mmap
    if hasattr(file, "getvalue"):
        content = bytearray(file.getvalue())
    else:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if tiff_page is not None:  # OpenCV 4.8 decodes only the page that the header points at
        size = 8 if _BIG_TIFF_VERSION in content[2:4] else 4
        offset = tiff_page.offset.to_bytes(size, "little" if content[:2] == b"II" else "big")
        content[size : 2 * size] = offset
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        return None
    pixels = np.atleast_3d(pixels)
    return pixels[:, :, [2, 1, 0, 3]] if pixels.shape[2] == 4 else pixels[:, :, ::-1]
