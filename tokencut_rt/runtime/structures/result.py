"""The result for one image."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.runtime.structures import drawing
from tokencut_rt.runtime.structures.arrays import get_array_module, to_host
from tokencut_rt.runtime.structures.class_matches import ClassMatches
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.matting import cut_out_object
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.source_image import SourceImage, SourceLoader

if TYPE_CHECKING:
    import supervision

    from tokencut_rt.runtime.depth.depth_map import Camera, DepthMap
    from tokencut_rt.runtime.depth.placement import Placement

JsonObject = dict[str, Any]
Locator = Callable[..., "Placement"]
"""Takes `PackedMasks` and the arguments of `Detections.locate`."""
T = TypeVar("T")
DetectionsT = TypeVar("DetectionsT", bound="Detections")
_MAX_NOTEBOOK_SIDE = 1024
# The fields that have a row for each object.
_OBJECT_ARRAYS = "xyxy", "confidence", "patch_masks", "candidate_indices", "descriptors", "ids"


@dataclass(eq=False)
class Detections:
    """The objects of one image. No later call modifies its arrays.

    It is a sequence: an index, a slice, a list of indices or a bool array selects objects, as another
    `Detections`. The arrays are NumPy's, or CuPy's after `to_gpu`.

    Example:
        ```python
        found = TokenCut("objects")("desk.jpg")
        confident = found[found.confidence > 0.7]
        print(confident.xyxy, confident.masks.shape)
        confident.save("overlay.jpg")
        ```
    """

    xyxy: NDArray[np.int64]
    """(n, 4) boxes in pixels of the upright image; right and bottom are exclusive."""
    confidence: NDArray[np.float32]
    """(n,) confidence scores from 0 to 1."""
    attention: NDArray[np.float32] = field(repr=False)
    """(rows, columns) foreground score for each patch: the eigenvector, or the detector's objectness."""
    patch_masks: NDArray[np.bool_] = field(repr=False)
    """(n, rows, columns) masks on the patch grid, before refinement."""
    prior: NDArray[np.float32] | None = field(repr=False)
    """(rows, columns) heat map of the foreground prior from 0 to 1, or None without a prior."""
    geometry: Geometry = field(repr=False)
    packed_masks: PackedMasks | None = field(repr=False)
    timings: dict[str, float] = field(repr=False)
    """Milliseconds for each stage, and their sum as "total"."""
    source: str | None = None
    """The image's file path, or None for an image in memory."""
    stamp: float | None = field(default=None, repr=False)
    """The ROS header's timestamp in seconds, or None for other images."""
    depth: "DepthMap | None" = field(default=None, repr=False)
    """The depth that was passed with the image, or None."""
    camera_moved: bool = field(default=False, repr=False)
    """Whether the view does not match `background`, so that background objects are reported too."""
    load_rgb: Callable[[], np.ndarray] | None = field(default=None, repr=False)
    """Returns the image for `plot`: it rereads the file, or references the caller's array."""
    locator: Locator | None = field(default=None, repr=False)
    logits: LogitCrops | None = field(default=None, repr=False)
    candidate_indices: NDArray[np.int64] | None = field(default=None, repr=False)
    descriptors: NDArray[np.float32] | None = field(default=None, repr=False)
    embedder: Callable[[np.ndarray], np.ndarray] | None = field(default=None, repr=False)
    matches: ClassMatches | None = field(default=None, repr=False)

    @classmethod
    def from_grid_detections(
        cls, grid: GridDetections, geometry: Geometry, laps: dict[str, float], source: str | None
    ) -> "Detections":
        """Convert `grid` to image pixels. `laps` has the milliseconds of each stage."""
        xyxy, packed = grid.compute_pixel_boxes(geometry), grid.packed_masks
        arrays = xyxy, grid.confidence, grid.attention, grid.masks, grid.prior
        timings = laps | {"total": sum(laps.values())}
        result = cls(*arrays, geometry, packed, timings, source)
        result.logits = None if packed else grid.logits
        result.candidate_indices = grid.candidate_indices
        result.descriptors, result.matches = grid.descriptors, grid.matches
        return result

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self: DetectionsT, index: int | slice | ArrayLike) -> DetectionsT:
        indices = np.atleast_1d(np.arange(len(self))[_normalise_index(index)])
        changes = {
            name: values[get_array_module(values).asarray(indices)]
            for name in _OBJECT_ARRAYS
            if (values := getattr(self, name, None)) is not None
        }
        packed_masks = self.packed_masks and self.packed_masks.select_objects(indices)
        logits = self.logits and self.logits.select_objects(indices)
        matches = self.matches and self.matches.select_objects(indices)
        return replace(self, packed_masks=packed_masks, logits=logits, matches=matches, **changes)

    def __iter__(self: DetectionsT) -> Iterator[DetectionsT]:
        return (self[index] for index in range(len(self)))

    def __getstate__(self) -> dict[str, object]:
        """Omit the image when pickling."""
        return vars(self) | {"load_rgb": None}

    @property
    def size_wh(self) -> tuple[int, int]:
        """The upright image's (width, height) in pixels."""
        return self.geometry.source_hw[1], self.geometry.source_hw[0]

    @property
    def class_names(self) -> list[str | None]:
        """Each object's class in the gallery, or None if no class matches or there is no gallery."""
        return self._get_matches().names

    @property
    def class_ids(self) -> NDArray[np.int64]:
        """(n,) indices into the gallery's `class_names`, with -1 where no class matches."""
        return self._xp.asarray(self._get_matches().ids)

    @property
    def class_scores(self) -> NDArray[np.float32]:
        """(n,) scores from 0 to 1 for the most similar class, which matches from 0.5 on."""
        return self._xp.asarray(self._get_matches().scores)

    @cached_property
    def embeddings(self) -> NDArray[np.float32]:
        """(n, channels) unit vectors of appearance and colour, whose dot product measures likeness.

        They are computed on first access, with no backbone pass. They require the detector.
        """
        if self.descriptors is None or self.embedder is None:
            raise TokenCutError("embeddings require the detector: use preset='objects' or 'best'")
        return self._xp.asarray(self.embedder(self.descriptors))

    @cached_property
    def pixel_masks(self) -> PackedMasks:
        """The run-length encoded masks, from which every full-size array is painted on access."""
        if self.packed_masks:
            return self.packed_masks
        if self.logits:
            return PackedMasks.from_logits(self.logits, self.geometry)
        return PackedMasks.from_patches(self.patch_masks, self.geometry)

    @cached_property
    def masks(self) -> NDArray[np.bool_]:
        """(n, H, W) masks, computed on first access."""
        return self.pixel_masks.to_dense(self._xp)

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """(H, W) union of all masks."""
        return self.pixel_masks.paint_values([True] * len(self), bool, self._xp)

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        """(H, W) label image: 0 for the background, else the first covering object's label value."""
        return self.pixel_masks.paint_values(self.label_values, np.int32, self._xp)

    @property
    def label_values(self) -> list[int]:
        """Each object's value in `labels`: its track id, or without tracking its index plus 1."""
        ids = getattr(self, "ids", None)
        return list(range(1, len(self) + 1)) if ids is None else ids.tolist()

    @cached_property
    def soft_mask(self) -> NDArray[np.float32]:
        """(H, W) from 0 to 1: the refined `mask` before its threshold, or `mask` if unrefined."""
        if self.packed_masks and self.packed_masks.soft_levels is not None:
            return self._xp.asarray(self.packed_masks.to_soft_mask())
        return self.mask.astype(np.float32)

    def mask_in_box(self, index: int) -> NDArray[np.bool_]:
        """Crop one object's mask to its box, without caching a full-size mask.

        Args:
            index: The object's index.

        Returns:
            A bool host array of the size of `xyxy[index]`.
        """
        return self.pixel_masks.unpack_crop(index)

    def paint_masks(self, values: Sequence[int], dtype: type) -> np.ndarray:
        """Paint the masks into one image. Where they overlap, the earlier object is on top.

        Args:
            values: The pixel value for each object.
            dtype: The image's element type.

        Returns:
            An (H, W) host array that is 0 outside the masks.
        """
        return self.pixel_masks.paint_values(values, dtype)

    def alpha(self, index: int, image: ArrayLike | None = None) -> NDArray[np.uint8]:
        """Compute one object's soft alpha, which is that of `cutout`.

        If there is no image to estimate it from, it is the mask with a feathered edge.

        Args:
            index: The object's index.
            image: As for `cutout`, but never required.

        Returns:
            An (H, W) host array from 0 to 255.
        """
        mask, box = self.mask_in_box(index), self.xyxy[index].tolist()
        try:
            pixels = self._load_source(image).pixels
        except TokenCutError:
            if image is not None:
                raise
            return drawing.feather_mask(mask, box, self.geometry.source_hw)
        rgba, (left, top, right, bottom) = cut_out_object(pixels, mask, box)
        alpha = np.zeros(self.geometry.source_hw, np.uint8)
        alpha[top:bottom, left:right] = rgba[:, :, 3]
        return alpha

    def cutout(self, index: int, image: ArrayLike | None = None) -> Image.Image:
        """Cut one object out of the image, with a soft edge that is free of the background's colour.

        Args:
            index: The object's index.
            image: uint8 RGB or RGBA of shape (H, W, 3 or 4). It is required where `plot` requires it.

        Returns:
            An RGBA image of the input's size, with the input's transparency and ICC profile.

        Raises:
            TokenCutError: `image` is required but missing, or has another shape or type.

        Example:
            ```python
            TokenCut("best")("dog.jpg").cutout(0).save("dog.png")
            ```
        """
        source, box = self._load_source(image), self.xyxy[index].tolist()
        rgba, (left, top, _, _) = cut_out_object(source.pixels, self.mask_in_box(index), box)
        cutout = Image.new("RGBA", self.size_wh)
        cutout.paste(Image.fromarray(rgba), (left, top))
        cutout.info["icc_profile"] = source.icc_profile
        return cutout

    def plot(self, image: ArrayLike | None = None) -> NDArray[np.uint8]:
        """Draw the masks, boxes, ids, class names and confidences on a copy of the image.

        With depth, it draws 3D boxes and grasps. A grasp is white if its object is pickable, and
        otherwise red.

        Args:
            image: uint8 RGB of shape (H, W, 3) to draw on, by default the input image. It is required
                for a result from a video, from a generator passed to `map`, or from a pickle.

        Returns:
            An (H, W, 3) RGB array.

        Raises:
            TokenCutError: `image` is required but missing, or has another shape or type.
        """
        rgb = self._load_pixels(image)
        labels = self.label_values
        confidences = self.confidence.tolist()
        captions = list(map(drawing.format_caption, labels, confidences, self.class_names))
        wireframes = self.placement.project_wireframes() if self.placement else None
        return drawing.draw_objects(rgb, self.pixel_masks, labels, captions, wireframes)

    def picture(self, image: ArrayLike | None = None) -> Image.Image:
        """Draw the objects like `plot`, but return a PIL image.

        Args:
            image: As for `plot`.

        Returns:
            An RGB image.
        """
        return Image.fromarray(self.plot(image))

    def save(self, path: str | os.PathLike[str], image: ArrayLike | None = None) -> Path:
        """Write `plot(image)` to an image file.

        Args:
            path: The output file. Its suffix selects the format, and missing directories are created.
            image: As for `plot`.

        Returns:
            The path of the written file.

        Raises:
            TokenCutError: `path` is the input image, or cannot be written.
        """
        return drawing.save_image(self.picture(image), path, self.source)

    def to_gpu(self: DetectionsT) -> DetectionsT:
        """Copy the result to the current GPU.

        Returns:
            A result with CuPy arrays. Its `masks`, `mask` and `labels` are painted on the GPU when
            they are read, so no full-size array is uploaded.
        """
        cupy = import_optional("cupy")
        names = "xyxy", "confidence", "attention", "patch_masks", "prior"
        present = [name for name in names if getattr(self, name) is not None]
        arrays = {name: cupy.asarray(getattr(self, name)) for name in present}
        return replace(self, packed_masks=self.pixel_masks, **arrays)

    @cached_property
    def placement(self) -> "Placement | None":
        """Each object's 3D points, oriented box and grasp, or None if no depth was passed."""
        return None if self.depth is None else self.locate(self.depth)

    def locate(
        self,
        depth: "ArrayLike | str | os.PathLike[str] | DepthMap",
        intrinsics: "ArrayLike | str | os.PathLike[str] | Mapping[str, object] | Camera | None" = None,
        metres_per_unit: float | None = None,
        distortion: ArrayLike | None = None,
        *,
        depth_range: tuple[float, float] | None = None,
        gripper_width: float | None = None,
    ) -> "Placement":
        """Compute the 3D placement of these objects from a depth image. The masks do not change.

        Args:
            depth: An (H, W) array or a file of distances along the optical axis, aligned to the image.
            intrinsics: (fx, fy, cx, cy) in pixels, the 3 x 3 camera matrix, a `Camera`, or a
                calibration file or its fields.
            metres_per_unit: The unit of `depth`. It defaults to the calibration's; without either,
                uint16 is millimetres and floats are metres.
            distortion: OpenCV's distortion coefficients, for an image that is not rectified.
            depth_range: The (near, far) distances in metres outside which an object gets no grasp.
                Defaults to the setting of the `TokenCut` that detected the objects.
            gripper_width: The gripper's maximum opening in metres. Defaults to that setting too.

        Returns:
            Each object's points, oriented box and grasp, in metres in the camera's frame.

        Raises:
            TokenCutError: `depth` has another size or an implausible unit, or `intrinsics` is invalid.

        Example:
            ```python
            placement = cut(rgb).locate(depth, intrinsics=(fx, fy, cx, cy))
            print(placement.centre[0], placement.grasp.width[0])
            ```
        """
        assert self.locator
        options = {"depth_range": depth_range, "gripper_width": gripper_width}
        overrides = {name: value for name, value in options.items() if value is not None}
        arguments = to_host(depth), intrinsics, metres_per_unit, distortion
        return self.locator(self.pixel_masks, *arguments, **overrides)

    def to_supervision(self) -> "supervision.Detections":
        """Convert the result for the `supervision` library.

        Returns:
            The boxes, masks, confidences and any track ids. With a gallery it has `class_ids`, and
            `data["class_name"]` with "" where no class matches. Without, every class id is 0.
        """
        converted = import_optional("supervision", "supervision").Detections(
            xyxy=to_host(self.xyxy).astype(np.float32),
            mask=to_host(self.masks),
            confidence=to_host(self.confidence),
            class_id=self.matches.ids.copy() if self.matches else np.zeros(len(self), int),
            tracker_id=getattr(self, "ids", None),
        )
        if self.matches:
            converted["class_name"] = np.array([name or "" for name in self.class_names], str)
        return converted

    def to_dict(self) -> JsonObject:
        """Convert the result to the record that `tokencut detect --json` prints.

        Returns:
            "source", "width", "height", "objects" and, for a ROS image, "stamp". Each object has "xyxy"
            and "confidence" and, with a gallery, "class_name", "class_id" and "class_score". With
            depth, there is also "pick_order", and each object has "box_3d", "grasp" and
            "pick_blockers".
        """
        pairs = zip(self.xyxy.tolist(), self.confidence.tolist(), strict=True)
        objects = [{"xyxy": box, "confidence": round(confidence, 4)} for box, confidence in pairs]
        if self.matches:
            for item, match in zip(objects, self.matches.to_dicts(), strict=True):
                item |= match
        width, height = self.size_wh
        record = {"source": self.source, "width": width, "height": height, "objects": objects}
        if self.placement is not None:
            record["pick_order"] = self.placement.pick_order.tolist()
            for item, placement in zip(objects, self.placement.to_dicts(), strict=True):
                item |= placement
        if self.camera_moved:
            record["camera_moved"] = True
        return record if self.stamp is None else record | {"stamp": self.stamp}

    def _load_pixels(self, image: ArrayLike | None, has_alpha: bool = False) -> np.ndarray:
        """Return `image`, by default the input as RGB, after validating its shape and type."""
        if image is None and self.load_rgb is None:
            raise TokenCutError("this result does not hold its image: pass it, as in plot(image)")
        pixels = self.load_rgb() if image is None and self.load_rgb else np.asarray(to_host(image))
        shape = (*self.geometry.source_hw, 4 if has_alpha else 3)
        if pixels.shape != shape or pixels.dtype != np.uint8:
            raise TokenCutError(
                f"image must be uint8 {'RGBA' if has_alpha else 'RGB'} of shape {shape}, "
                f"got {pixels.dtype} of shape {pixels.shape}"
            )
        return pixels

    def _load_source(self, image: ArrayLike | None) -> SourceImage:
        if image is None and isinstance(self.load_rgb, SourceLoader):
            source = self.load_rgb.load_source()
            return replace(source, pixels=self._load_source(source.pixels).pixels)
        image = None if image is None else np.asarray(to_host(image))
        return SourceImage(self._load_pixels(image, image is not None and image.shape[2:] == (4,)))

    def _repr_jpeg_(self) -> bytes | None:
        """Render the result in a Jupyter notebook."""
        return drawing.encode_jpeg(self.plot(), _MAX_NOTEBOOK_SIDE) if self.load_rgb else None

    def _get_matches(self) -> ClassMatches:
        return self.matches or ClassMatches.create_unmatched(len(self))

    @property
    def _xp(self) -> ModuleType:
        return get_array_module(self.xyxy)


DetectionsOrError = Detections | TokenCutError


def _normalise_index(index: slice | ArrayLike) -> slice | np.ndarray:
    if isinstance(index, slice):
        return index
    indices = np.asarray(to_host(index))
    return indices if indices.size else indices.astype(int)  # an empty list converts to float


def unwrap_or_raise(result: T | TokenCutError) -> T:
    """Return `result`, or raise it if it is an error."""
    if isinstance(result, TokenCutError):
        raise result
    return result


def add_error_source(source: str | None, error: TokenCutError) -> TokenCutError:
    """Return `error` with its message prefixed by the `source` path, if there is one."""
    if source is None:
        return error
    prefixed = TokenCutError(f"{source}: {error}")
    prefixed.__cause__ = error.__cause__
    return prefixed
