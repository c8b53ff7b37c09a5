"""The settings of a `TokenCut`, their validation, and the presets."""

import math
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from tokencut_rt.errors import SettingsError
from tokencut_rt.host import get_cpu_count
from tokencut_rt.models.backbones import DEFAULT_BACKBONE
from tokencut_rt.models.detector import (
    CANDIDATE_COUNT,
    DEFAULT_MIN_CONFIDENCE,
    SHIPPED_BACKBONE,
    Detector,
)
from tokencut_rt.runtime.recognition.example_set import ExampleSet

CHOICES: dict[str, tuple[str | None, ...]] = {
    "engine": ("auto", "tensorrt", "cupy", "onnxruntime", "openvino", "torch", "numba"),
    "precision": ("auto", "fp32", "fp16", "bf16", "int8"),
    "method": ("tokencut", "detector", "lost", "found"),
    "rank": ("confidence", "salience"),
    "refine": ("crf", "bilateral", None),
    "split": ("mean", "kmeans", "em", "energy"),
    "solver": ("lanczos", "lobpcg"),
}
_FAST_SIZE = 320
PRESETS: dict[str, dict[str, object]] = {
    "default": {},
    "paper": {"precision": "fp32", "size": "native", "prior": None, "min_confidence": 0.0},
    "fast": {"size": _FAST_SIZE},
    "best": {"method": "detector", "rank": "salience", "max_objects": 1, "refine": "crf"},
    "objects": {"method": "detector"},
}
MAX_OBJECTS = CANDIDATE_COUNT
MAX_TILED_OBJECTS = 1000
_MIN_TILE_SIZE = 64
_MAX_NEAR_METRES = 50
_CUT_ONLY_SETTINGS = ("prior", "tau", "split", "solver")
_DETECTOR_ONLY_SETTINGS = ("gallery", "background", "tile_size")

PathLike: TypeAlias = str | os.PathLike[str]
MaskLike: TypeAlias = ArrayLike | PathLike | list[ArrayLike | PathLike]
"""An (H, W) mask, the path of a mask file, or a list of them."""
RegionLike: TypeAlias = MaskLike
"""A box (left, top, right, bottom), a polygon of (x, y) vertices, a `MaskLike`, or a list of them."""
BackgroundLike: TypeAlias = MaskLike
"""An image, the path of an image or a directory, a list of them, or "auto"."""


class ConfigureOptions(TypedDict, total=False):
    """The settings that `TokenCut.configure` can change after construction.

    Attributes:
        roi: The region to search. Its bounding box is cropped before resizing, and no pixel outside
            the region is in a mask. Results stay in the full image's coordinates. The default,
            None, is the whole image.
        ignore: A region whose pixels are excluded from every mask. Defaults to None.
        min_confidence: The confidence, from 0 to 1, below which an object is discarded. Defaults
            to 0.05 for the cut, 0.4 for the detector, and 0 under the preset "paper".
        max_objects: The maximum number of objects per image, from 1 to 100. Defaults to 100 for
            the detector, and to 1 for the other methods and under the preset "best". With
            `tile_size`, the default and the limit are 1,000.
        min_area: The number of image pixels in a mask below which its object is discarded. Such an
            object does not count towards the detector's `max_objects`, except under "best". Prompted
            objects are always reported. Defaults to None.
        max_area: The number of pixels above which an object is discarded, likewise. Defaults to None.
        background: For a fixed camera, the empty scene, whose objects are not reported: an image
            file, an RGB array, a directory or a list of up to 16 images, or "auto" to learn it from
            each video or stream. At construction it implies `method="detector"`. Defaults to None.
        depth_range: The (near, far) distances in metres along the optical axis, where `far` may be
            infinite. With depth, only the objects in this range are reported. A prompted object
            outside it is reported without a grasp. The default, None, is any distance.
        gripper_width: The gripper's maximum opening in metres. No grasp is wider, and an object
            that does not fit comes last in `placement.pick_order`. The default, None, is any width.
        gallery: The examples by which objects are named: a `Gallery`, its file, or a directory with
            a subdirectory of images for each class. At construction it implies `method="detector"`.
            The default, None, names no object.
        classes: The names of the gallery's classes to report. Other objects are discarded before
            `max_objects` applies. The default, None, reports all objects, including unnamed ones.
    """

    roi: RegionLike | None
    ignore: RegionLike | None
    min_confidence: float
    max_objects: int
    min_area: float | None
    max_area: float | None
    background: BackgroundLike | None
    depth_range: tuple[float, float] | None
    gripper_width: float | None
    gallery: PathLike | ExampleSet | None
    classes: Collection[str] | None


class TokenCutOptions(ConfigureOptions, total=False):
    """The keyword arguments of `TokenCut`, which include `ConfigureOptions` and override the preset.

    `tau`, `prior`, `split` and `solver` apply to the cut, and are rejected with the detector.

    Attributes:
        device: "auto" (default), "cpu", "cuda", "cuda:N", or the index of a GPU.
        threads: The CPU thread limit for the engine, the kernels and image decoding. The default,
            None, uses every CPU available to the process.
        backbone: The name of a built-in backbone, a Hugging Face repository, a safetensors file or
            an exported directory. Defaults to "dino-s16", or to the backbone that the detector
            was trained on.
        heads: The attention head count, for a checkpoint from which it cannot be inferred.
        size: The long side of the backbone's input in pixels. "auto" (default) keeps the long side
            between 224 and 640, and "native" does not resize.
        tile_size: The side in image pixels, at least 64, of overlapping tiles whose objects are
            merged with those of the whole view, to find small objects. It implies
            `method="detector"`, and applies to images without prompts, depth, `background` or
            `refine`. The default, None, uses no tiles.
        tau: The cosine similarity above which two patches are connected in the graph, in
            (-1, 0.999]. The default, None, uses the backbone's threshold.
        method: "tokencut" (default) for the normalised cut, "detector" for the instance detector,
            or the related methods "lost" and "found". "lost" requires `max_objects=1`.
        detector: A file written by `tokencut_rt.train`, which implies `method="detector"`. The
            default, None, uses the bundled detector.
        rank: The order of the detector's objects: "confidence" (default), or "salience", which
            puts the main object first.
        prior: The foreground prior that selects the object's side of the cut: "auto" (default),
            "unionseg", "unioncut", a file written by `tokencut_rt.fit`, or None for the paper's rule.
        refine: The mask refinement: None (default), "crf" for a dense CRF, or "bilateral" for the
            bilateral solver.
        split: The rule that bipartitions the eigenvector: "mean" (default), "kmeans", "em" or
            "energy".
        solver: The eigensolver: "lanczos" (default) or "lobpcg".
        pixel_range: The (low, high) values that map to black and white in images with more than
            8 bits per channel. The default, None, measures the range from the pixels.
    """

    device: str | int
    threads: int | None
    backbone: PathLike
    heads: int | None
    size: int | Literal["auto", "native"]
    tile_size: int | None
    tau: float | None
    method: Literal["tokencut", "detector", "lost", "found"]
    detector: PathLike | None
    rank: Literal["confidence", "salience"]
    prior: PathLike | None
    refine: Literal["crf", "bilateral"] | None
    split: Literal["mean", "kmeans", "em", "energy"]
    solver: Literal["lanczos", "lobpcg"]
    pixel_range: tuple[float, float] | None


@dataclass(frozen=True)
class Settings:
    """The validated settings of a `TokenCut`. `TokenCut` and `TokenCutOptions` document the fields."""

    engine: str = "auto"
    precision: str = "auto"
    device: str | int = "auto"
    threads: int | None = None
    backbone: PathLike = DEFAULT_BACKBONE
    heads: int | None = None
    size: int | str = "auto"
    tile_size: int | None = None
    tau: float | None = None
    method: str = "tokencut"
    detector: PathLike | None = None
    rank: str = "confidence"
    prior: PathLike | None = "auto"
    refine: str | None = None
    max_objects: int = 1
    split: str = "mean"
    solver: str = "lanczos"
    min_confidence: float = 0.05
    min_area: float | None = None
    max_area: float | None = None
    background: BackgroundLike | None = None
    roi: RegionLike | None = None
    ignore: RegionLike | None = None
    pixel_range: tuple[float, float] | None = None
    depth_range: tuple[float, float] | None = None
    gripper_width: float | None = None
    gallery: PathLike | ExampleSet | None = None
    classes: Collection[str] | None = None

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: object) -> "Settings":
        """Apply `overrides` to `preset`, and fill in the defaults that depend on the method."""
        validate_choice("preset", preset, PRESETS)
        reject_unknown_settings(overrides, [field.name for field in fields(cls)])
        values: dict[str, Any] = PRESETS[preset] | overrides
        if (detector := values.get("detector")) is not None:
            method = values["method"] = overrides.get("method", "detector")
            validate_setting("method", method, method == "detector", "'detector' with a detector")
        if any(values.get(n) is not None for n in _DETECTOR_ONLY_SETTINGS) and preset != "paper":
            values.setdefault("method", "detector")
        if values.get("method") == "detector":
            if conflicts := [n for n in _CUT_ONLY_SETTINGS if overrides.get(n) is not None]:
                raise SettingsError(
                    f"{conflicts[0]}={overrides[conflicts[0]]!r} is a setting of the cut, but method is "
                    "'detector': remove it, or use preset='default'"
                )
            limit = _get_object_limit(values.get("tile_size"))
            values = {"max_objects": limit, "min_confidence": DEFAULT_MIN_CONFIDENCE} | values
            if "backbone" not in values:
                values["backbone"] = _read_detector_backbone(detector)
        return cls(**values)

    def __post_init__(self) -> None:
        def check_field(name: str, is_valid: object, expected: str) -> None:
            validate_setting(name, getattr(self, name), bool(is_valid), expected)

        for name, choices in CHOICES.items():
            validate_choice(name, getattr(self, name), choices)
        for name, count in (("threads", self.threads), ("heads", self.heads)):
            check_field(name, count is None or is_positive_integer(count), "a positive integer")
        if self.tile_size is not None:
            is_valid = is_positive_integer(self.tile_size) and self.tile_size >= _MIN_TILE_SIZE
            check_field("tile_size", is_valid, f"an integer of at least {_MIN_TILE_SIZE}, or None")
            expected = "with tile_size, as in preset='objects'"
            check_field("method", self.uses_detector, f"'detector' {expected}")
            check_field("rank", self.rank == "confidence", f"'confidence' {expected}")
            check_field("refine", self.refine is None, f"None {expected}")
            if self.background is not None:
                self.reject_tiles("a background")
        limit = _get_object_limit(self.tile_size)
        is_valid = is_positive_integer(self.max_objects) and self.max_objects <= limit
        check_field("max_objects", is_valid, f"an integer from 1 to {limit}")
        check_field("max_objects", self.method != "lost" or self.max_objects == 1, "1 for LOST")
        check_field("backbone", isinstance(self.backbone, str | os.PathLike), "a name or a path")
        for name, path in (("prior", self.prior), ("detector", self.detector)):
            check_field(name, isinstance(path, str | os.PathLike | None), "a name, a path or None")
        is_valid = self.size in ("auto", "native") or is_positive_integer(self.size)
        check_field("size", is_valid, "'auto', 'native' or the long side in pixels")
        is_valid = self.tau is None or (isinstance(self.tau, Real) and -1 < self.tau <= 0.999)
        check_field("tau", is_valid, "a cosine similarity in (-1, 0.999]")
        is_valid = isinstance(self.min_confidence, Real) and 0 <= self.min_confidence <= 1
        check_field("min_confidence", is_valid, "a number from 0 to 1")
        min_area, max_area = (_get_area(self.min_area, 0), _get_area(self.max_area, math.inf))
        check_field("min_area", 0 <= min_area < math.inf, "a number of pixels, or None")
        expected = f"at least {'1 pixel' if min_area < 1 else f'min_area={min_area:g}'}, or None"
        check_field("max_area", max_area >= max(min_area, 1), expected)
        if self.pixel_range is not None:
            bounds = np.asarray(self.pixel_range)
            is_pair = bounds.shape == (2,) and bounds.dtype.kind in "iuf"
            is_increasing = is_pair and 0 < np.diff(bounds * 1.0) < np.inf
            check_field("pixel_range", is_increasing, "(low, high) with low < high")
        if self.background is not None:
            expected = "'detector' with a background, as in preset='objects'"
            check_field("method", self.uses_detector, expected)
        validate_picking_settings(self.depth_range, self.gripper_width)
        is_valid = isinstance(self.gallery, str | os.PathLike | ExampleSet | None)
        check_field("gallery", is_valid and self.gallery != "", "a Gallery, a file or a directory")
        if self.gallery is not None:
            check_field(
                "method", self.uses_detector, "'detector' with a gallery, as in preset='objects'"
            )
        if (classes := self.classes) is not None:
            is_list = isinstance(classes, Collection) and not isinstance(classes, str)
            names = tuple(classes) if is_list else (classes,)
            check_field("classes", all(isinstance(name, str) for name in names), "a list of names")
            check_field("classes", self.gallery is not None, "None without a gallery")
            object.__setattr__(self, "classes", names)
        match = re.fullmatch(r"auto|cpu|cuda|(cuda:)?\d+", str(self.device))
        check_field("device", match, "'auto', 'cpu', 'cuda', 'cuda:N' or a GPU index")

    def reject_tiles(self, feature: str) -> None:
        """Raise a `SettingsError` if `tile_size` is set, because `feature` does not support tiles."""
        validate_setting(
            "tile_size", self.tile_size, self.tile_size is None, f"None with {feature}"
        )

    @property
    def gpu_index(self) -> int | None:
        """The index of the requested GPU, or None if `device` is "auto" or "cpu"."""
        if self.device in ("auto", "cpu"):
            return None
        return int(str(self.device).removeprefix("cuda").removeprefix(":") or 0)

    @property
    def uses_detector(self) -> bool:
        return self.method == "detector"

    @property
    def limits_area(self) -> bool:
        return self.min_area is not None or self.max_area is not None

    @property
    def max_unfiltered_objects(self) -> int:
        """The number of objects to select in a view, before merging, `classes` and the area limits.

        Without `classes` it stays 1 for the main object, which no other object replaces.
        """
        if self.classes is not None or self.tile_size:
            return MAX_OBJECTS
        is_main_object = self.max_objects == 1 and (
            self.rank == "salience" or not self.uses_detector
        )
        return MAX_OBJECTS if self.limits_area and not is_main_object else self.max_objects

    @property
    def allows_int8(self) -> bool:
        """Whether `precision` is "int8", or is "auto" and may resolve to int8.

        Int8 scores the same as float32, but changes 3% of the cut's boxes. "auto" therefore allows
        it only for the detector and for small sizes, which do not reproduce the paper's boxes anyway.
        """
        is_small = not isinstance(self.size, str) and self.size <= _FAST_SIZE
        is_automatic = self.precision == "auto" and (is_small or self.uses_detector)
        return is_automatic or self.precision == "int8"

    @property
    def thread_count(self) -> int:
        return self.threads or get_cpu_count()


def _get_object_limit(tile_size: object) -> int:
    return MAX_OBJECTS if tile_size is None else MAX_TILED_OBJECTS


def _read_detector_backbone(path: PathLike | None) -> str:
    if path is None:
        return SHIPPED_BACKBONE
    validate_setting("detector", path, isinstance(path, str | os.PathLike), "a file path")
    return Detector.from_file(path).backbone


def validate_picking_settings(depth_range: object, gripper_width: object) -> None:
    """Reject invalid values, and values so large that they are probably millimetres."""
    if depth_range is not None:
        bounds = np.array(depth_range, object)
        is_pair = bounds.shape == (2,) and all(isinstance(bound, Real) for bound in bounds)
        is_valid = is_pair and 0 <= bounds[0] < min(bounds[1], _MAX_NEAR_METRES)
        expected = f"(near, far) in metres, with 0 <= near < far and near < {_MAX_NEAR_METRES}"
        validate_setting("depth_range", depth_range, is_valid, expected)
    if gripper_width is not None:
        is_valid = isinstance(gripper_width, Real) and 0 < float(gripper_width) < 1
        validate_setting("gripper_width", gripper_width, is_valid, "in metres, between 0 and 1")


def _get_area(value: object, default: float) -> float:
    """Return `default` for None, and NaN for anything that is not a number."""
    if value is None:
        return default
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def is_positive_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def validate_setting(name: str, value: object, is_valid: bool, expected: str) -> None:
    """Raise a `SettingsError` that states `name`, `expected` and `value`, unless `is_valid`."""
    if not is_valid:
        raise SettingsError(f"{name} must be {expected}, got {value!r}")


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    validate_setting(name, value, value in choices, f"one of {', '.join(map(str, choices))}")


def reject_unknown_settings(names: Iterable[str], known_names: Collection[str]) -> None:
    if unknown := set(names) - set(known_names):
        expected = ", ".join(known_names)
        raise SettingsError(f"there is no setting {min(unknown)!r}; expected one of {expected}")
