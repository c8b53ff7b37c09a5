"""Synthetic multi-object scenes, composed from source images that each show about one object.

A scene is a mosaic of image crops with groups of cut-outs pasted on it (copy-paste augmentation).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from tokencut_rt.runtime.structures.boxes import Box
from tokencut_rt.training.detector.provenance import (
    LABEL_CELLS_PER_PATCH,
    NO_SOURCE,
    Provenance,
    compute_source_indices,
)

_GRIDS = [(28, 28), (24, 32), (24, 32), (32, 24)]  # (rows, columns) in patches
# Camera-frame sizes. Without scenes this large, the masks of large objects are fragmented.
_LARGE_GRIDS = [(35, 46), (31, 46), (44, 33)]
_SMALL_GRIDS = [(12, 16), (11, 16), (16, 12), (16, 16), (15, 20)]  # for a small `size` setting
_GRID_CYCLE_LENGTH = 8  # of this many scenes, one is large and one is small
_EMPTY_PROBABILITY = 0.07
_TILE_COUNTS = [1, 1, 1, 1, 2, 3, 4, 6, 9]
_GROUP_SIZES = [1, 1, 1, 2, 2, 3, 3, 4, 5, 7]
_MAX_GROUPS = 5
_MIN_SCALE, _MAX_SCALE = 0.05, 0.6  # of a pasted object, as a fraction of the scene's size
_CUBOID_PROBABILITY = 0.12  # per group; cartons are rare in photographs and common in robotics
_NEIGHBOUR_COUNT = 8
_SCATTER_PROBABILITY = 0.22  # per scene: similar objects on a clear background, as on a parts tray
_SCATTER_COUNT_RANGE = 3, 30


@dataclass(frozen=True)
class SourceImages:
    """The images that scenes are composed from."""

    load_rgb: Callable[[int], np.ndarray]
    labels: np.ndarray  # uint8 (images, LABEL_MAP_SIZE, LABEL_MAP_SIZE); 0 is the background
    cutouts: np.ndarray  # indices of the images that satisfy `is_cutout`
    descriptors: np.ndarray  # a unit vector for each cut-out

    def find_neighbours(self, cutout_index: int) -> np.ndarray:
        """Return the indices into `cutouts` of the most similar ones, `cutout_index` first."""
        return np.argsort(-(self.descriptors @ self.descriptors[cutout_index]))[:_NEIGHBOUR_COUNT]


@dataclass(frozen=True)
class _Sprite:
    rgb: np.ndarray
    alpha: np.ndarray  # float32
    sources: np.ndarray  # float64, which OpenCV can warp and which represents any index exactly

    def __getitem__(self, region: tuple[slice, slice]) -> "_Sprite":
        return _Sprite(self.rgb[region], self.alpha[region], self.sources[region])


class SceneComposer:
    """Composes one scene, deterministically for given `images`, `seed` and `index`."""

    def __init__(self, images: SourceImages, patch_size: int, seed: int, index: int) -> None:
        self._images, self._rng = images, np.random.default_rng([seed, index])
        grids = {3: _SMALL_GRIDS, 7: _LARGE_GRIDS}.get(index % _GRID_CYCLE_LENGTH, _GRIDS)
        self._is_sparse = grids is not _GRIDS  # one tile, and few cut-outs
        self._grid_hw = grids[self._rng.integers(len(grids))]
        size_hw = self._grid_hw[0] * patch_size, self._grid_hw[1] * patch_size
        self._patch_size, self._scene_size = patch_size, (size_hw[0] * size_hw[1]) ** 0.5
        self._rgb = np.zeros((*size_hw, 3), np.float32)
        self._layers = np.zeros(size_hw, np.uint8)
        self._sources = np.full(size_hw, NO_SOURCE, np.float64)
        self._layer_count = 0

    def compose(self) -> tuple[np.ndarray, Provenance]:
        """Return the scene's uint8 RGB image and its provenance."""
        rng, (height, width) = self._rng, self._layers.shape
        is_empty = rng.random() < _EMPTY_PROBABILITY
        is_scatter = not is_empty and rng.random() < _SCATTER_PROBABILITY
        tile_count = (
            1 if is_empty or is_scatter or self._is_sparse else int(rng.choice(_TILE_COUNTS))
        )
        needs_group = tile_count == 1 and not self._is_sparse
        avoid_objects = is_empty or is_scatter or (needs_group and rng.random() < 0.4)
        for box in self._split_box((0, 0, width, height), tile_count):
            self._add_tile(box, avoid_objects)
        if avoid_objects and rng.random() < 0.3:
            self._remove_background_texture()
        if is_scatter:
            self._add_scattered_objects()
        elif not is_empty:
            max_groups = 2 if tile_count >= 4 or self._is_sparse else _MAX_GROUPS
            scales = np.exp(rng.uniform(np.log(_MIN_SCALE), np.log(_MAX_SCALE), max_groups))
            for scale in np.sort(scales[: rng.integers(int(needs_group), max_groups + 1)])[::-1]:
                self._add_group(scale * self._scene_size)

        rgb = self._simulate_camera()
        self._sources[len(rgb) :] = self._sources[:, rgb.shape[1] :] = NO_SOURCE
        self._layers[len(rgb) :] = self._layers[:, rgb.shape[1] :] = 0
        centres = (np.arange(LABEL_CELLS_PER_PATCH * length) + 0.5 for length in self._grid_hw)
        cells = np.ix_(
            *((c * self._patch_size / LABEL_CELLS_PER_PATCH).astype(int) for c in centres)
        )
        return rgb, Provenance(
            self._layers[cells], self._sources[cells].astype(np.int64), tile_count
        )

    def _split_box(self, box: Box, count: int) -> Iterator[Box]:
        """Partition `box` into `count` boxes by recursively splitting the longer axis."""
        if count == 1:
            yield box
            return
        left, top, right, bottom = box
        fraction = count // 2 / count * self._rng.uniform(0.75, 1.25)
        if right - left > bottom - top:
            x = round(left + fraction * (right - left))
            first, second = (left, top, x, bottom), (x, top, right, bottom)
        else:
            y = round(top + fraction * (bottom - top))
            first, second = (left, top, right, y), (left, y, right, bottom)
        yield from self._split_box(first, count // 2)
        yield from self._split_box(second, count - count // 2)

    def _add_tile(self, box: Box, avoid_objects: bool) -> None:
        """Fill `box` with a random crop or, with `avoid_objects`, the emptiest of 12 crops."""
        left, top, right, bottom = box
        aspect_ratio, crop_count = (right - left) / (bottom - top), 12 if avoid_objects else 1
        crops = [self._sample_crop(aspect_ratio, avoid_objects) for _ in range(crop_count)]
        crop = min(crops, key=self._estimate_object_fraction)
        size_wh, region = (right - left, bottom - top), np.s_[top:bottom, left:right]
        self._rgb[region] = _resize_image(crop.rgb, size_wh) * self._sample_gain()
        self._sources[region] = cv2.resize(crop.sources, size_wh, interpolation=cv2.INTER_NEAREST)
        self._layers[region] = self._layer_count
        self._layer_count += 1

    def _remove_background_texture(self) -> None:
        """Replace the background with its smoothed colour plus noise, like a table or a wall."""
        coarse = cv2.resize(self._rgb, (2, 2), interpolation=cv2.INTER_AREA)
        self._rgb[:] = cv2.resize(coarse, self._layers.shape[::-1], interpolation=cv2.INTER_CUBIC)
        self._rgb += self._rng.normal(0, 2, (*self._layers.shape, 1)).astype(np.float32)
        self._sources[:] = NO_SOURCE

    def _estimate_object_fraction(self, sprite: _Sprite) -> float:
        indices = sprite.sources[::8, ::8].astype(np.int64)
        return float((self._images.labels.reshape(-1)[indices] > 0).mean())

    def _sample_crop(self, aspect_ratio: float, is_small: bool) -> _Sprite:
        rng = self._rng
        sprite = self._load_sprite(int(rng.integers(len(self._images.labels))))
        image_height, image_width = sprite.alpha.shape
        height = min(image_height, image_width / aspect_ratio)
        height *= rng.uniform(0.35, 0.7) if is_small else rng.uniform(0.8, 1)
        height, width = max(1, int(height)), max(1, int(height * aspect_ratio))
        top, left = rng.integers(image_height - height + 1), rng.integers(image_width - width + 1)
        return sprite[top : top + height, left : left + width]

    def _load_sprite(self, index: int) -> _Sprite:
        """Load image `index` with object 1 as its alpha, and mirror it with probability 0.5."""
        rgb = self._images.load_rgb(index)
        sources = compute_source_indices(index, *rgb.shape[:2]).astype(np.float64)
        mask = (self._images.labels[index] == 1).astype(np.float32)
        sprite = _Sprite(rgb, cv2.resize(mask, rgb.shape[1::-1]), sources)
        return sprite[:, ::-1] if self._rng.random() < 0.5 else sprite

    def _add_group(self, object_size: float) -> None:
        """Paste similar objects that touch or overlap, so that the head learns their boundaries."""
        rng = self._rng
        count, is_collinear = int(rng.choice(_GROUP_SIZES)), rng.random() < 0.5
        object_size = min(object_size, self._scene_size * 1.1 / count**0.7)
        centre = rng.uniform(0.08, 0.92, 2) * self._layers.shape[::-1]
        heading = 0.0 if centre[0] < self._layers.shape[1] / 2 else np.pi
        gain, previous_size = self._sample_gain(), np.zeros(2)
        for index, sprite in enumerate(self._sample_similar_sprites(count)):
            scale = object_size * rng.uniform(0.8, 1.25) / np.sqrt(sprite.alpha.size)
            size = scale * np.array(sprite.alpha.shape[::-1])
            if index:
                angle = heading + rng.normal(0, 0.3) if is_collinear else rng.uniform(0, 2 * np.pi)
                distance = (size + previous_size) / 2 * rng.uniform(0.45, 1.2)
                centre = centre + distance * (np.cos(angle), np.sin(angle))
            self._paste_sprite(sprite, centre, size, gain)
            previous_size = size

    def _add_scattered_objects(self) -> None:
        """Paste similar objects on a jittered grid, so that the head learns to separate them."""
        rng, size_wh = self._rng, np.array(self._layers.shape[::-1])
        count = round(np.exp(rng.uniform(*np.log(_SCATTER_COUNT_RANGE))))
        spacing = min(self._scene_size * rng.uniform(0.5, 0.95) / count**0.5, size_wh.min() / 2)
        spacing = max(spacing, 2.5 * self._patch_size)
        grid_wh = (size_wh // spacing).astype(int)
        centres = np.indices(grid_wh).reshape(2, -1).T + 0.5
        centres = centres * spacing + rng.random(2) * (size_wh - grid_wh * spacing)
        distances = np.linalg.norm(centres - rng.random(2) * size_wh, axis=1)
        centres = centres[np.argsort(distances)[:count]]
        centres += rng.normal(0, rng.uniform(0, 0.2) * spacing, centres.shape)
        object_size, gain = spacing * rng.uniform(0.55, 1.05), self._sample_gain()
        for centre, sprite in zip(centres, self._sample_similar_sprites(len(centres)), strict=True):
            sprite_wh = np.array(sprite.alpha.shape[::-1])
            size = sprite_wh * object_size * rng.uniform(0.8, 1.2) / sprite_wh.max()
            self._paste_sprite(sprite, centre, size, gain)

    def _sample_similar_sprites(self, count: int) -> Iterator[_Sprite]:
        """Yield `count` cuboids, copies of one cut-out, or cut-outs with similar descriptors."""
        rng, cutouts = self._rng, self._images.cutouts
        neighbours = cutouts[self._images.find_neighbours(int(rng.integers(len(cutouts))))]
        if rng.random() < 0.35:
            neighbours = neighbours[:1]
        use_cuboids = rng.random() < _CUBOID_PROBABILITY
        for _ in range(count):
            yield (
                self._render_cuboid() if use_cuboids else self._load_cutout(rng.choice(neighbours))
            )

    def _load_cutout(self, index: int) -> _Sprite:
        sprite = self._load_sprite(index)
        left, top, width, height = cv2.boundingRect((sprite.alpha > 0).astype(np.uint8))
        return sprite[top : top + height, left : left + width]

    def _render_cuboid(self) -> _Sprite:
        """Render three faces of a cuboid, textured with an image crop or a single colour."""
        rng = self._rng
        yaw, pitch = rng.uniform(0.1, 1.47), rng.uniform(0.25, 0.9)
        lengths = 100 * np.exp(rng.uniform(-0.7, 0.7, 3))
        edges = lengths[:, None] * np.array([
            (np.cos(yaw), -np.sin(yaw) * np.sin(pitch)),
            (-np.sin(yaw), -np.cos(yaw) * np.sin(pitch)),
            (0, np.cos(pitch)),
        ])  # fmt: skip
        corner = -edges.clip(max=0).sum(0)
        width, height = np.ceil(np.abs(edges).sum(0)).astype(int).tolist()
        texture = _resize_image(self._sample_crop(1.0, True).rgb, (128, 128))
        if rng.random() < 0.25:
            texture[:] = texture[64, 64]
        rgb, alpha = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.float32)
        for first_edge, second_edge in ((0, 1), (0, 2), (1, 2)):
            matrix = np.column_stack([edges[first_edge] / 127, edges[second_edge] / 127, corner])
            face = cv2.warpAffine(np.ones((128, 128), np.uint8), matrix, (width, height)) > 0
            rotated = np.ascontiguousarray(np.rot90(texture, int(rng.integers(4))))
            warped = cv2.warpAffine(rotated, matrix, (width, height), None, 1, cv2.BORDER_REFLECT)
            rgb[face], alpha[face] = warped[face] * rng.uniform(0.55, 1), 1
        return _Sprite(rgb, alpha, np.full(alpha.shape, NO_SOURCE, np.float64))

    def _paste_sprite(
        self, sprite: _Sprite, centre: np.ndarray, size: np.ndarray, gain: np.ndarray
    ) -> None:
        """Blend `sprite` into a new layer, rotated and with a shadow. `centre` and `size` are (x, y)."""
        rng, radius = self._rng, np.hypot(*size) * 0.7 + 4  # covers any rotation and the shadow
        left, top = np.maximum(centre - radius, 0).astype(int)
        right, bottom = np.maximum(centre + radius, 0).astype(int)
        window = np.s_[top:bottom, left:right]
        if not (background := self._rgb[window]).size:
            return
        window_wh = background.shape[1::-1]
        size_wh = max(2, round(size[0])), max(2, round(size[1]))
        angle = rng.uniform(-180, 180) if rng.random() < 0.08 else rng.normal(0, 6)
        matrix = cv2.getRotationMatrix2D((size_wh[0] / 2, size_wh[1] / 2), angle, 1)
        matrix[:, 2] += centre - size / 2 - (left, top)
        alpha = cv2.warpAffine(_resize_image(sprite.alpha, size_wh), matrix, window_wh)
        if not (covered := alpha > 0.5).any():
            return
        rgb = _resize_image(sprite.rgb, size_wh)
        rgb = cv2.warpAffine(rgb, matrix, window_wh, borderMode=cv2.BORDER_REPLICATE) * gain
        # Partially match the background's illumination, so that the head cannot use it as a cue.
        illumination_ratio = (background[covered].mean(0) + 20) / (rgb[covered].mean(0) + 20)
        rgb *= illumination_ratio ** np.float32(rng.uniform(0, 0.45))
        shadow = cv2.blur(np.roll(alpha, int(0.04 * size[1]), 0), (1 + size_wh[0] // 8,) * 2)
        background *= 1 - np.float32(rng.uniform(0, 0.45)) * shadow[:, :, None]
        alpha = cv2.GaussianBlur(alpha, (0, 0), rng.uniform(0.3, 1.0))
        background += (rgb - background) * alpha[:, :, None]

        sources = cv2.resize(sprite.sources, size_wh, interpolation=cv2.INTER_NEAREST)
        sources = cv2.warpAffine(
            sources, matrix, window_wh, flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE
        )
        self._sources[window][covered] = sources[covered]
        self._layers[window][covered] = self._layer_count
        self._layer_count += 1

    def _sample_gain(self) -> np.ndarray:
        return (self._rng.uniform(0.75, 1.15) * self._rng.uniform(0.93, 1.07, 3)).astype(np.float32)

    def _simulate_camera(self) -> np.ndarray:
        """Apply random greyscale, blur, JPEG compression, and cropping to a size that needs padding."""
        rng = self._rng
        rgb: np.ndarray = self._rgb.clip(0, 255).astype(np.uint8)
        if rng.random() < 0.06:
            rgb = cv2.cvtColor(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        if rng.random() < 0.3:
            rgb = cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.4, 1.2))
        if rng.random() < 0.5:
            bottom, right = rgb.shape[:2] - rng.integers(self._patch_size, size=2)
            rgb = rgb[:bottom, :right]
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 96))]
        return np.asarray(cv2.imdecode(cv2.imencode(".jpg", rgb, quality)[1], cv2.IMREAD_COLOR))


def _resize_image(image: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
    interpolation = cv2.INTER_AREA if size_wh[0] < image.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(image, size_wh, interpolation=interpolation)
