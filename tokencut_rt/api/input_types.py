"""The types of the public API's image, video and depth arguments."""

from collections.abc import Iterable
from typing import Protocol, TypeAlias

from PIL import Image

from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sources.intrinsics import IntrinsicsLike as IntrinsicsLike
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.settings import PathLike
from tokencut_rt.runtime.structures.frame import Frame


class SupportsDLPack(Protocol):
    """A NumPy array, a CuPy array, a PyTorch tensor, or any other array that supports DLPack."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


ImageLike: TypeAlias = PathLike | Image.Image | SupportsDLPack | Frame | LazyFrame
"""An image file, a PIL image, or a host or GPU array of shape (H, W) or (H, W, 1, 3 or 4)."""
ImageSource: TypeAlias = PathLike | Iterable[ImageLike]
"""The path, glob pattern or URL of several images, or an iterable of images."""
StreamSource: TypeAlias = int | ImageSource
"""A camera index, a device path, a URL, a GStreamer pipeline, a recording or an iterable of images."""
DepthLike: TypeAlias = PathLike | SupportsDLPack | DepthMap
"""A depth file, or an (H, W) array of uint16 millimetres or float metres, aligned to the image."""
