"""Conversion of files, PIL images and arrays to upright 8-bit frames."""

import os
from types import ModuleType

import numpy as np
from PIL import Image
from typing_extensions import TypeIs

from tokencut_rt.errors import SettingsError, TokenCutError, import_optional
from tokencut_rt.io.decoding.image_files import decode_image
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.scaling import PixelScaler
from tokencut_rt.io.redaction import redact_source
from tokencut_rt.io.sources.locations import SourceKind, classify_source
from tokencut_rt.kernels import Array
from tokencut_rt.runtime.structures.frame import BGR, GREY, RGB, Frame
from tokencut_rt.runtime.structures.geometry import check_pixel_limit

_DLPACK_GPUS = (2, 13)  # CUDA, and CUDA managed memory


def get_image_name(image: object) -> str | None:
    """Return the display name of `image`, or None if it has no name."""
    if isinstance(image, LazyFrame):
        return image.name
    return redact_source(image) if is_path(image) else None


def is_path(image: object) -> TypeIs[str | os.PathLike[str]]:
    return isinstance(image, str | os.PathLike)


def to_frame(image: object, color: str = "rgb", scaler: PixelScaler | None = None) -> Frame:
    """Convert a path, PIL image, host or GPU array, or `LazyFrame` to a `Frame`.

    `color` is the channel order of an array, and is ignored for other types. `scaler` converts
    high-bit-depth pixels to 8 bits; a stream passes the same instance for every frame.
    """
    if color not in ("rgb", "bgr"):
        raise SettingsError(f"color must be 'rgb' or 'bgr', got {color!r}")
    if isinstance(image, Frame):
        return image
    if isinstance(image, LazyFrame):
        return to_frame(image.load(), "rgb", scaler)
    scaler = scaler or PixelScaler()
    if is_path(image):
        return _from_array(decode_file(image), "rgb", scaler, np)
    if isinstance(image, Image.Image):
        return _from_array(decode_image(image), "rgb", scaler, np)
    if isinstance(image, np.ndarray):
        return _from_array(np.asarray(image), color, scaler, np)
    if not hasattr(image, "__dlpack_device__"):
        actual = type(image).__name__
        raise TokenCutError(f"image must be a path, PIL image, NumPy or GPU array, got {actual}")
    has_cuda_interface = hasattr(image, "__cuda_array_interface__")
    on_gpu = has_cuda_interface or image.__dlpack_device__()[0] in _DLPACK_GPUS
    xp = import_optional("cupy") if on_gpu else np
    try:
        pixels = image if isinstance(image, xp.ndarray) else xp.from_dlpack(image)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TokenCutError(f"the array cannot be shared through DLPack: {error}") from error
    return _from_array(pixels, color, scaler, xp)


def decode_file(image: str | os.PathLike[str]) -> np.ndarray:
    """Decode the file that `image` names, without scaling its pixels."""
    if os.path.isfile(image):  # classifying it would hold the GIL for a further 0.1 ms
        return decode_image(image)
    source = classify_source(image)
    if source.kind in (SourceKind.URL, SourceKind.PIPELINE):
        raise TokenCutError(f"expected an image file, got a {source.kind.value}; use `stream`")
    if source.kind is SourceKind.GLOB:
        raise TokenCutError("no such file; for a glob pattern, use `map`")
    return decode_image(source.location)


def _from_array(pixels: Array, color: str, scaler: PixelScaler, xp: ModuleType) -> Frame:
    shape = pixels.shape
    if len(shape) == 2:
        pixels = pixels[:, :, None]
    elif len(shape) != 3 or shape[2] not in (1, 3, 4):
        hint = "; for a batch, use `map`" if len(shape) == 4 else ""
        if len(shape) == 3 and shape[0] in (1, 3, 4):
            hint = "; if it is channels-first, move axis 0 to the end"
        raise TokenCutError(f"image shape must be (H, W) or (H, W, 1, 3 or 4), got {shape}{hint}")
    if pixels.size == 0:
        raise TokenCutError(f"image must not be empty, got shape {shape}")
    check_pixel_limit(*shape[:2])
    pixels = scaler(pixels)
    if pixels.shape[2] == 1:
        return Frame(pixels, GREY)
    if pixels.shape[2] == 4:
        pixels = _blend_over_white(pixels, xp)
    elif pixels.strides[2] < 0:  # un-reverse a `[..., ::-1]` view, to avoid a copy
        return Frame(pixels[:, :, ::-1], RGB if color == "bgr" else BGR)
    return Frame(pixels, BGR if color == "bgr" else RGB)


def _blend_over_white(pixels: Array, xp: ModuleType) -> Array:
    """Composite `pixels` over white. A constant fourth channel is opaque or padding, as in BGRx."""
    if pixels[:, :, 3].min() == pixels[:, :, 3].max():
        return pixels
    blended = xp.empty((*pixels.shape[:2], 3), np.uint8)
    alpha = pixels[:, :, 3].astype(np.uint16)
    for channel in range(3):
        blended[:, :, channel] = 255 - ((255 - pixels[:, :, channel]) * alpha + 127) // 255
    return blended
