"""Uniform sampling of a user's images, resized for the backbone."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.scaling import PixelRange, PixelScaler
from tokencut_rt.io.sources.images import get_image_name, to_frame
from tokencut_rt.io.sources.resolve import open_images
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.result import add_error_source

log = logging.getLogger(__name__)

ProgressCallback = Callable[[Iterable[Any], int | None, str], Iterable[Any]]
"""Wraps an iterable to report progress. Its arguments are the items, any count and a description."""


class ImageSampler:
    """At most `max_count` evenly spaced images of a directory, glob, bag or iterable, as RGB.

    An unreadable image is logged, counted in `failure_count`, and skipped.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[object],
        topic: str | None,
        max_count: int,
        size: int | str,
        patch_size: int,
        progress: ProgressCallback | None = None,
        pixel_range: PixelRange | None = None,
    ) -> None:
        images = open_images(source, topic) if isinstance(source, str | os.PathLike) else source
        self._images: Any = images if isinstance(images, Sized) else list(images)
        self._size, self._patch_size = size, patch_size
        self._progress = progress
        self._pixel_range = pixel_range
        count = len(self._images)
        self.indices = set(np.linspace(0, count - 1, min(max_count, count)).round().astype(int))
        self.failure_count = 0

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (rgb for _, rgb in self.iter_indexed())

    def iter_indexed(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each sampled image's index in the source, and its uint8 (H, W, 3) RGB array."""
        selected: Iterable[tuple[int, object]] = self._select_images()
        if self._progress:
            selected = self._progress(selected, len(self), "reading")
        for index, image in selected:
            try:
                frame = to_frame(image, scaler=PixelScaler(self._pixel_range))
                geometry = Geometry.from_source_size(frame.size_hw, self._size, self._patch_size)
            except TokenCutError as error:
                self._record_failure(add_error_source(get_image_name(image), error))
            else:
                yield index, frame.to_rgb(geometry.input_hw)

    def _select_images(self) -> Iterator[tuple[int, object]]:
        try:
            yield from (pair for pair in enumerate(self._images) if pair[0] in self.indices)
        except TokenCutError as error:  # a truncated bag
            self._record_failure(error)

    def _record_failure(self, error: TokenCutError) -> None:
        log.error("%s", error)
        self.failure_count += 1
