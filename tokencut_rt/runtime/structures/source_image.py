"""An input image with the transparency and the colour space that inference discards."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SourceImage:
    pixels: np.ndarray
    """Upright uint8 (H, W, 3) RGB or, if the image has transparency, (H, W, 4) straight RGBA."""
    icc_profile: bytes | None = None
    """The RGB profile of `pixels`."""
    png_chunks: tuple[tuple[bytes, bytes], ...] = ()
    """(type, data) of the PNG chunks that describe a colour space without a profile."""


@dataclass(frozen=True)
class SourceLoader:
    """A result's `load_rgb` for an input from which a `SourceImage` can be loaded too."""

    load_rgb: Callable[[], np.ndarray]
    load_source: Callable[[], SourceImage]

    def __call__(self) -> np.ndarray:
        return self.load_rgb()
