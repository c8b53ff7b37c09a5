"""Prompts: the points, box and mask that together select one object."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.region import Crop
from tokencut_rt.runtime.structures.shapes import Shape, ShapeKind, parse_shapes

MAX_PROMPTS = 1000
MAX_POINTS = 256  # in one prompt, both kinds together


@dataclass(frozen=True, eq=False)
class Prompt:
    """Several hints about one object, in pixels of the upright image.

    A positive point is always inside the object's mask, and a negative point is always outside it.
    To correct a result, pass the same prompt again with a further point.

    Args:
        points: The (x, y) of a pixel on the object, or a list of them.
        negative_points: The (x, y) of a pixel that is not on the object, or a list of them. The two
            lists may have 256 points in total.
        box: The (left, top, right, bottom) around the whole object.
        mask: An approximate (H, W) mask of the object, or the path of a mask file.

    Raises:
        TokenCutError: A value is malformed, a pixel is in both lists, or there is no hint at all.

    Example:
        ```python
        prompt = Prompt(points=[(310, 200), (280, 330)], negative_points=[(120, 340)])
        found = cut("desk.jpg", prompt=prompt)
        ```
    """

    points: ArrayLike | None = ()
    negative_points: ArrayLike | None = ()
    box: ArrayLike | None = None
    mask: ArrayLike | str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (
            count := sum(_count_prompts(p, 1) for p in (self.points, self.negative_points))
        ) > MAX_POINTS:
            raise SettingsError(
                f"points and negative_points must have at most {MAX_POINTS} points in total, got "
                f"{count:,}: pass a mask instead"
            )
        is_file = isinstance(self.mask, str | PathLike)
        parsed = self.parse_hints(None if is_file else self.mask)
        if not (is_file or parsed.shapes):
            raise SettingsError("Prompt requires points, negative_points, box or mask, got none")
        pixels = {tuple(np.floor(point.values)) for point in parsed.points}
        for point in parsed.negative_points:
            if tuple(np.floor(point.values)) in pixels:
                raise SettingsError(f"{point} is on the same pixel as one of `points`")
        # Copies, so that a later change to the caller's lists does not change the prompt.
        for name in ("points", "negative_points"):
            points = tuple(tuple(point.values.tolist()) for point in getattr(parsed, name))
            object.__setattr__(self, name, points)
        object.__setattr__(self, "box", parsed.box and tuple(parsed.box.values.tolist()))
        if parsed.mask:
            object.__setattr__(self, "mask", parsed.mask.values)

    @classmethod
    def from_dict(cls, values: object, *, allows_mask_file: bool = False) -> "Prompt":
        """Create a prompt from a decoded JSON object, whose keys are the names of the arguments.

        Args:
            values: The decoded JSON.
            allows_mask_file: Whether it may have a "mask". Leave it unset for input from a network.

        Returns:
            The prompt.

        Raises:
            TokenCutError: `values` is not a dict, has an unknown key, or has a malformed value.
        """
        names = [field.name for field in fields(cls) if allows_mask_file or field.name != "mask"]
        if not isinstance(values, dict) or not values.keys() <= set(names):
            raise SettingsError(
                f"a prompt must be a JSON object with keys among {', '.join(names)}, "
                f"got {repr(values)[:200]}"
            )
        return cls(**values)

    def parse_hints(self, mask: object) -> "ParsedPrompt":
        """Return the hints as shapes. `mask` is the array that `self.mask` is or names."""
        return ParsedPrompt(
            tuple(parse_shapes("points", self.points, "point")),
            tuple(parse_shapes("negative_points", self.negative_points, "point")),
            _parse_single_shape("box", self.box),
            _parse_single_shape("mask", mask),
        )


PromptLike: TypeAlias = Prompt | Sequence[Prompt]
"""One prompt, or a list that has one for each object."""


@dataclass(frozen=True, eq=False)
class ParsedPrompt:
    """The hints about one object as validated shapes, with any mask file read."""

    points: tuple[Shape, ...] = ()
    negative_points: tuple[Shape, ...] = ()
    box: Shape | None = None
    mask: Shape | None = None

    @classmethod
    def from_shape(cls, shape: Shape) -> "ParsedPrompt":
        """Return the prompt whose only hint is a point, box or mask."""
        if shape.kind == "point":
            return cls(points=(shape,))
        return cls(box=shape) if shape.kind == "box" else cls(mask=shape)

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "ParsedPrompt":
        """Return the prompt whose only hint is the bool (H, W) `mask`."""
        return cls(mask=Shape("mask", mask, "mask"))

    @property
    def shapes(self) -> list[Shape]:
        """Every hint: the mask, the box, the positive points and then the negative points."""
        return [*filter(None, (self.mask, self.box)), *self.points, *self.negative_points]

    @property
    def selects_object(self) -> bool:
        """Whether there is a hint other than negative points."""
        return bool(self.points or self.box or self.mask)

    @property
    def main_shape(self) -> Shape:
        """The hint that says most about the object's extent."""
        return self.mask or self.box or self.points[0]

    @property
    def is_mask_only(self) -> bool:
        return self.shapes == [self.mask]

    def get_clicks(self) -> list[tuple[int, int, bool]]:
        """Return each point's pixel as (x, y, whether it is positive), positive points first."""
        groups = (self.points, True), (self.negative_points, False)
        return [
            (int(p.values[0]), int(p.values[1]), flag) for points, flag in groups for p in points
        ]


Prompts = Sequence[ParsedPrompt] | None
"""One prompt for each object to report, which may be none at all, or None for automatic detection."""


def parse_prompts(
    point: object = None, box: object = None, mask: object = None
) -> list[ParsedPrompt]:
    """Return a prompt for each point, then each box, then each mask. An argument may be a list."""
    values: dict[ShapeKind, object] = {"point": point, "box": box, "mask": mask}
    shapes = [shape for kind, value in values.items() for shape in parse_shapes(kind, value, kind)]
    return list(map(ParsedPrompt.from_shape, shapes))


def _parse_single_shape(kind: ShapeKind, value: object) -> Shape | None:
    shapes = parse_shapes(kind, value, kind)
    if len(shapes) > 1:
        raise SettingsError(
            f"a Prompt takes one {kind}, got {len(shapes)}: pass a list of prompts for several objects"
        )
    return shapes[0] if shapes else None


def check_prompt_count(point: object, box: object, mask: object, other_count: int = 0) -> None:
    """Raise `SettingsError` for more than `MAX_PROMPTS` prompts, without reading their values."""
    count = (
        _count_prompts(point, 1) + _count_prompts(box, 1) + _count_prompts(mask, 2) + other_count
    )
    if count > MAX_PROMPTS:
        raise SettingsError(
            f"point, box, mask and prompt must have at most {MAX_PROMPTS:,} prompts in total, got "
            f"{count:,}: pass them in several calls, which share one backbone pass"
        )


def _count_prompts(value: object, prompt_ndim: int) -> int:
    """Count by the first item's nesting depth. One prompt has `prompt_ndim` axes, or is a file."""
    item, shape = value, list[int]()
    while isinstance(item, list | tuple) and item:
        shape.append(len(item))
        item = item[0]
    shape += [1] * prompt_ndim if isinstance(item, str | PathLike) else getattr(item, "shape", ())
    return shape[0] if len(shape) > prompt_ndim else int(len(shape) == prompt_ndim)


def map_prompt_to_crop(
    prompt: ParsedPrompt, size_hw: tuple[int, int], crop: Crop | None
) -> ParsedPrompt:
    """Convert `prompt` from the coordinates of an image of `size_hw` to those of `crop`.

    A negative point that `crop` excludes is dropped, because it is outside every mask already.

    Raises:
        TokenCutError: A hint has no pixel in the image, or a positive one has none that `crop` allows.
    """
    for shape in prompt.shapes:
        left, top, right, bottom = shape.get_bounds(size_hw)
        if left == right or top == bottom:
            raise TokenCutError(f"{shape} has no pixel in the {size_hw[1]} x {size_hw[0]} image")
    if crop is None:
        return prompt

    def map_shape(shape: Shape) -> Shape:
        if not crop.has_allowed_pixel(cropped := shape.to_crop_coordinates(crop.xyxy)):
            raise TokenCutError(f"{shape} lies outside `roi` or inside `ignore`")
        return cropped

    negative_points = (point.to_crop_coordinates(crop.xyxy) for point in prompt.negative_points)
    return ParsedPrompt(
        tuple(map(map_shape, prompt.points)),
        tuple(filter(crop.has_allowed_pixel, negative_points)),
        prompt.box and map_shape(prompt.box),
        prompt.mask and map_shape(prompt.mask),
    )


def compute_prompt_coverage(prompt: Shape, geometry: Geometry, scale: int = 1) -> np.ndarray:
    """Return the fraction of each cell that `prompt` covers, with `scale` cells per patch side.

    A point covers its cell entirely. At least one cell is above 0.
    """
    if prompt.kind == "mask":
        return geometry.compute_cell_coverage(prompt.values, scale)
    left, top, right, bottom = prompt.get_bounds(geometry.source_hw)
    rows, columns = (
        (np.minimum(ends, stop) - np.maximum(starts, start)).clip(0) / (ends - starts)
        for (starts, ends), start, stop in zip(
            geometry.get_cell_spans(scale), (top, left), (bottom, right), strict=True
        )
    )
    if prompt.kind == "point":
        rows, columns = (np.arange(len(axis)) == (axis > 0).argmax() for axis in (rows, columns))
    return np.outer(rows, columns).astype(np.float32)
