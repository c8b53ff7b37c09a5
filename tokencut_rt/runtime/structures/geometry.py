"""The backbone's input size, and the mapping between its patch grid and the image's pixels."""

from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import Array, CellAxis

MAX_PIXELS = 80_000_000
MAX_NODES = 16_384
_MAX_WORKING_SIDE = 1024
_MIN_AUTO_SIDE, _MAX_AUTO_SIDE = 224, 640


def check_pixel_limit(height: int, width: int) -> None:
    """Raise `TokenCutError` if an image of this size has more than `MAX_PIXELS`."""
    if height * width > MAX_PIXELS:
        raise TokenCutError(
            f"image size {width} x {height} exceeds the limit of {MAX_PIXELS // 10**6} megapixels: "
            "downscale the image"
        )


@dataclass(frozen=True)
class Geometry:
    """An image of `source_hw`, resized to `input_hw` and divided into cells of `cell_size` pixels.

    With a `crop`, only that box of the image is resized.
    """

    source_hw: tuple[int, int]
    input_hw: tuple[int, int]
    cell_size: int
    crop: tuple[int, int, int, int] | None = None

    @classmethod
    @lru_cache(maxsize=256)
    def from_source_size(
        cls, source_hw: tuple[int, int], size: int | str, patch_size: int
    ) -> "Geometry":
        """Choose the input size for the `size` setting: "auto", "native" or a long side in pixels."""
        (height, width), long_side = source_hw, max(source_hw)
        if size == "auto":
            size = min(max(long_side, _MIN_AUTO_SIDE), _MAX_AUTO_SIDE)
        if size not in ("native", long_side):
            scale = int(size) / long_side / patch_size
            height, width = (patch_size * max(1, int(side * scale + 0.5)) for side in source_hw)
        geometry = cls(source_hw, (height, width), patch_size)
        if geometry.node_count > MAX_NODES:
            raise TokenCutError(
                f"size={size!r} gives an input of {width} x {height} with {geometry.node_count:,} "
                f"patches, over the limit of {MAX_NODES:,}: set a smaller `size`"
            )
        return geometry

    @property
    def grid_hw(self) -> tuple[int, int]:
        return -(-self.input_hw[0] // self.cell_size), -(-self.input_hw[1] // self.cell_size)

    @property
    def node_count(self) -> int:
        rows, columns = self.grid_hw
        return rows * columns

    @property
    def working_hw(self) -> tuple[int, int]:
        """The size at which masks are refined."""
        scale = min(1, _MAX_WORKING_SIDE / max(self.source_hw))
        return max(1, round(self.source_hw[0] * scale)), max(1, round(self.source_hw[1] * scale))

    def map_boxes_to_pixels(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (n, 4) `boxes` from cells to source pixels."""
        (tops, bottoms), (lefts, rights) = self.get_cell_spans()
        pixel_boxes = [
            (lefts.item(left), tops.item(top), rights.item(right - 1), bottoms.item(bottom - 1))
            for left, top, right, bottom in boxes.tolist()
        ]
        return np.array(pixel_boxes, np.int64).reshape(-1, 4)

    def map_cells_to_pixels(self, cells: Array, xp: ModuleType = np) -> Array:
        """Resample (..., rows, columns) `cells` to (..., *source_hw) with the array module `xp`.

        A pixel that overlaps several cells takes their maximum.
        """
        for axis in (-1, -2):  # columns first, so that the full-size pass copies contiguous rows
            first, last = self.get_pixel_cell_ranges(axis)
            resampled = xp.take(cells, xp.asarray(first), axis)
            for offset in range(1, int((last - first).max()) + 1):
                others = xp.take(cells, xp.asarray(np.minimum(first + offset, last)), axis)
                resampled = xp.maximum(resampled, others)
            cells = resampled
        if self.crop is None:
            return cells
        left, top, right, bottom = self.crop
        uncropped = xp.zeros((*cells.shape[:-2], *self.source_hw), cells.dtype)
        uncropped[..., top:bottom, left:right] = cells
        return uncropped

    def get_pixel_cell_ranges(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last cell that each pixel row (`axis` 0) or column (1) overlaps."""
        starts, ends = self.get_cell_spans()[axis]
        pixels = np.arange(starts[0], ends[-1])
        return np.searchsorted(ends, pixels, "right"), np.searchsorted(starts, pixels, "right") - 1

    def compute_cell_coverage(self, mask: np.ndarray, scale: int = 1) -> np.ndarray:
        """Return the fraction of each cell that a full-size bool `mask` covers.

        `scale` is the number of cells along each side of a patch.
        """
        (tops, bottoms), (lefts, rights) = self.get_cell_spans(scale)
        row_sums = [mask[top:bottom].sum(0) for top, bottom in zip(tops, bottoms, strict=True)]
        prefix_sums = np.pad(np.cumsum(row_sums, 1), ((0, 0), (1, 0)))
        areas = np.outer(bottoms - tops, rights - lefts)
        return ((prefix_sums[:, rights] - prefix_sums[:, lefts]) / areas).astype(np.float32)

    def get_extent_in_cells(self, cells_hw: tuple[int, ...]) -> tuple[float, float]:
        """Return the image's height and width on a grid of `cells_hw` that spans the padded input."""
        height, width = (
            pixels / self.cell_size * cells / patches
            for pixels, cells, patches in zip(self.input_hw, cells_hw, self.grid_hw, strict=True)
        )
        return height, width

    @lru_cache(maxsize=256)  # noqa: B019 (a geometry is a few integers)
    def get_cell_axes(self, cells_hw: tuple[int, int]) -> tuple[CellAxis, CellAxis]:
        """Return how the rows and the columns of a grid of `cells_hw` map to source pixels."""
        left, top, right, bottom = self.crop or (0, 0, self.source_hw[1], self.source_hw[0])
        rows, columns = self.get_extent_in_cells(cells_hw)
        return ((bottom - top) / rows, top, bottom), ((right - left) / columns, left, right)

    def crop_padding(self, values: np.ndarray) -> np.ndarray:
        """Return (..., rows, columns) `values` without the cells that lie in the padding."""
        rows, columns = self.get_extent_in_cells(values.shape[-2:])
        return values[..., : max(1, round(rows)), : max(1, round(columns))]

    def get_cell_spans(self, scale: int = 1) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the cells' (starts, exclusive ends) in source pixels, for rows and for columns.

        `scale` is the number of cells along each side of a patch. Each cell spans at least a pixel.
        """
        left, top, right, bottom = self.crop or (0, 0, self.source_hw[1], self.source_hw[0])
        return [
            _compute_axis_spans(top, bottom - top, self.input_hw[0], self.cell_size, scale),
            _compute_axis_spans(left, right - left, self.input_hw[1], self.cell_size, scale),
        ]


@lru_cache(maxsize=64)
def _compute_axis_spans(
    offset: int, source_length: int, input_length: int, cell_size: int, scale: int
) -> tuple[np.ndarray, np.ndarray]:
    cell_count, scaled_length = -(-input_length // cell_size) * scale, input_length * scale
    edges = np.minimum(np.arange(cell_count + 1) * cell_size, scaled_length)
    edges = (2 * edges * source_length + scaled_length) // (2 * scaled_length)
    starts = np.minimum(edges[:-1], source_length - 1)
    return offset + starts, offset + np.maximum(edges[1:], starts + 1)
