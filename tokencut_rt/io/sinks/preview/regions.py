"""A stream's region as the page shows it, and the reason why a click outside it is dropped."""

import numpy as np
from PIL import Image

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sinks.preview.snapshots import encode_image
from tokencut_rt.runtime.structures.region import Region

_OUTSIDE_RGBA, _IGNORED_RGBA = (0, 0, 0, 150), (255, 60, 60, 150)
_STRIPE_WIDTH_FRACTION = 1 / 100  # of the image's long side


class RegionMasks:
    """A `Region`, rasterised as two (H, W) bool masks: `is_outside` its ROI, and `is_ignored`."""

    def __init__(self, region: Region, size_hw: tuple[int, int], key: str) -> None:
        self.key = key
        self._region, self._size_hw = region, size_hw
        self.is_outside = np.full(size_hw, bool(region.roi))
        self.is_ignored = np.zeros(size_hw, bool)
        for shape in region.roi:
            self.is_outside &= ~shape.to_mask(size_hw)
        for shape in region.ignore:
            self.is_ignored |= shape.to_mask(size_hw)

    def is_raster_of(self, region: Region, size_hw: tuple[int, int]) -> bool:
        shapes = list(region.roi), list(region.ignore), size_hw
        return shapes == (list(self._region.roi), list(self._region.ignore), self._size_hw)

    def validate_click(self, x: int, y: int, roi_name: str) -> None:
        """Raise `TokenCutError` if the pixel is excluded. `roi_name` is the ROI's name on the page."""
        if self.is_ignored[y, x] or self.is_outside[y, x]:
            reason = (
                "in an ignored area (--ignore)" if self.is_ignored[y, x] else f"outside {roi_name}"
            )
            raise TokenCutError(f"the click at ({x}, {y}) was dropped: it is {reason}")

    def render_png(self) -> bytes:
        """Render a layer that darkens the excluded pixels, with red stripes on the ignored ones."""
        height, width = self._size_hw
        stripe_width = max(1, round(_STRIPE_WIDTH_FRACTION * max(height, width)))
        is_stripe = np.add.outer(np.arange(height), np.arange(width)) // stripe_width % 2 == 0
        layer = np.zeros((height, width, 4), np.uint8)
        layer[self.is_outside | self.is_ignored] = _OUTSIDE_RGBA
        layer[self.is_ignored & is_stripe] = _IGNORED_RGBA
        return encode_image(Image.fromarray(layer), "PNG")
