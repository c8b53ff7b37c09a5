"""Conversion of the region, prompt and depth arguments, each of which may be a file path."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from numpy.typing import ArrayLike

from tokencut_rt.api.input_types import DepthLike, IntrinsicsLike
from tokencut_rt.errors import SettingsError
from tokencut_rt.io.decoding.depth_files import read_depth
from tokencut_rt.io.mask_files import read_mask
from tokencut_rt.io.sources.images import is_path
from tokencut_rt.io.sources.intrinsics import read_intrinsics
from tokencut_rt.runtime.depth.depth_map import Camera, DepthMap
from tokencut_rt.runtime.depth.placement import Placement
from tokencut_rt.runtime.settings import MaskLike, RegionLike
from tokencut_rt.runtime.structures.prompt import (
    ParsedPrompt,
    Prompt,
    PromptLike,
    Prompts,
    check_prompt_count,
    parse_prompts,
)
from tokencut_rt.runtime.structures.region import Region
from tokencut_rt.runtime.structures.result import Locator, to_host
from tokencut_rt.runtime.structures.shapes import parse_shapes

DepthMapFactory = Callable[[tuple[int, int]], DepthMap]
"""Creates the depth map for an image of (height, width), and raises if the sizes differ."""


def read_region(roi: RegionLike | None = None, ignore: RegionLike | None = None) -> Region:
    return Region(
        parse_shapes("roi", _read_mask_files(roi), "box", "polygon", "mask"),
        parse_shapes("ignore", _read_mask_files(ignore), "box", "polygon", "mask"),
    )


def read_prompts(
    point: ArrayLike | None = None,
    box: ArrayLike | None = None,
    mask: MaskLike | None = None,
    prompt: PromptLike | None = None,
) -> Prompts:
    """Return the prompts in the order of the parameters, or None if every argument is None.

    Each argument is one prompt or a list, which may be empty.
    """
    if point is None and box is None and mask is None and prompt is None:
        return None
    items = prompt if isinstance(prompt, list | tuple) else [] if prompt is None else [prompt]
    check_prompt_count(point, box, mask, len(items))
    prompts = parse_prompts(point, box, _read_mask_files(mask)) + list(map(read_prompt, items))
    if not all(parsed.selects_object for parsed in prompts):
        raise SettingsError("prompt requires points, a box or a mask, got only negative_points")
    return prompts


def read_prompt(prompt: object) -> ParsedPrompt:
    """Parse one `Prompt`, and read its mask file. It may have only negative points."""
    if not isinstance(prompt, Prompt):
        raise SettingsError(f"prompt must be a Prompt or a list of them, got {repr(prompt)[:200]}")
    return prompt.parse_hints(_read_mask_files(prompt.mask))


def read_depth_arguments(
    depth: DepthLike | None,
    intrinsics: IntrinsicsLike | None = None,
    metres_per_unit: float | None = None,
) -> DepthMapFactory | None:
    """Read `depth` and `intrinsics` if they are paths. Return None if there is no depth."""
    if depth is None:
        if intrinsics is not None:
            raise SettingsError("intrinsics requires depth, got depth=None")
        return None
    values, camera = _read_depth_files(depth, intrinsics)
    return partial(DepthMap.from_array, values, camera, metres_per_unit=metres_per_unit)


def locate_with_files(
    locator: Locator,
    masks: object,
    depth: DepthLike,
    intrinsics: IntrinsicsLike | None,
    *arguments: object,
    **keywords: object,
) -> Placement:
    """Call `locator` after reading `depth` and `intrinsics`, which may be paths."""
    return locator(masks, *_read_depth_files(depth, intrinsics), *arguments, **keywords)


def _read_depth_files(
    depth: DepthLike, intrinsics: IntrinsicsLike | None
) -> tuple[ArrayLike | DepthMap, Camera | None]:
    depth_file = depth if is_path(depth) else None
    values = read_depth(depth) if is_path(depth) else cast("ArrayLike | DepthMap", to_host(depth))
    return values, None if intrinsics is None else read_intrinsics(intrinsics, depth_file)


def _read_mask_files(value: RegionLike | None) -> Any:
    if isinstance(value, list | tuple):
        return [read_mask(item) if is_path(item) else item for item in value]
    return read_mask(value) if is_path(value) else value
