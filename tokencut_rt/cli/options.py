"""The options that several commands share, and their parsers."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from tokencut_rt.io.mask_files import read_object_masks
from tokencut_rt.runtime.structures.prompt import Prompt

Values = dict[str, Any]
"""Parsed options, as keyword arguments for the Python API."""

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Rle = Annotated[bool, typer.Option("--rle", help="Print JSON with each mask as COCO RLE.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace edited files and other programs' files.")
]
Topic = Annotated[str | None, typer.Option(help="The image topic, for a ROS bag that has several.")]
MaxImages = Annotated[int, typer.Option(min=1, help="The image limit; sampling is uniform.")]

_FRAMES_PANEL = "Frames"
Start = Annotated[
    int, typer.Option(help="The number of the first frame, from 0.", rich_help_panel=_FRAMES_PANEL)
]
Stop = Annotated[
    int | None, typer.Option(help="Stop before this frame number.", rich_help_panel=_FRAMES_PANEL)
]
Stride = Annotated[
    int, typer.Option(help="The step between frame numbers.", rich_help_panel=_FRAMES_PANEL)
]

_PANEL = "Prompts (repeat an option for several objects)"
Points = Annotated[
    list[str] | None,
    typer.Option(metavar="X,Y", help="A pixel on an object.", rich_help_panel=_PANEL),
]
Boxes = Annotated[
    list[str] | None,
    typer.Option(metavar="LEFT,TOP,RIGHT,BOTTOM", help="An object's box.", rich_help_panel=_PANEL),
]
Masks = Annotated[
    list[Path] | None,
    typer.Option(
        help="An object's mask file, or a label image of several objects.",
        exists=True,
        dir_okay=False,
        rich_help_panel=_PANEL,
    ),
]
NegativePoints = Annotated[
    list[str] | None,
    typer.Option(
        metavar="X,Y",
        help="A pixel outside the object. With it, every --point, --box and --mask is of that one object.",
        rich_help_panel=_PANEL,
    ),
]
_PROMPT_EXAMPLE = '{"points": [[31, 20], [28, 33]], "negative_points": [[12, 34]]}'
PromptTexts = Annotated[
    list[str] | None,
    typer.Option(
        metavar="JSON",
        help="One object's hints, as a JSON object with any of points, negative_points, box and mask.",
        rich_help_panel=_PANEL,
    ),
]
Depth = Annotated[
    str | None,
    typer.Option(
        help="Aligned depth: a file, a directory of files named like the images, a bag's topic, or none.",
        rich_help_panel="Depth",
    ),
]
Intrinsics = Annotated[
    str | None,
    typer.Option(
        help="fx,fy,cx,cy, or a calibration file of ROS, OpenCV, Open3D, RealSense, BOP or Kalibr.",
        show_default="an intrinsics.json near the depth files, or a bag's camera_info",
        rich_help_panel="Depth",
    ),
]
MetresPerUnit = Annotated[
    float | None,
    typer.Option(
        help="The metres in one unit of depth, such as 0.0001.",
        show_default="the calibration's, or else 0.001 for 16 bits and 1 for floats",
        rich_help_panel="Depth",
    ),
]


def parse_prompts(
    points: list[str] | None,
    boxes: list[str] | None,
    masks: list[Path] | None,
    negative_points: list[str] | None = None,
    prompt_texts: list[str] | None = None,
) -> Values:
    """Convert the prompt options to keyword arguments of `TokenCut.__call__`, each of them a list."""
    keywords: Values = {
        "point": [_parse_coordinates(text, 2, "--point") for text in points or ()],
        "box": [_parse_coordinates(text, 4, "--box") for text in boxes or ()],
        "mask": [mask for path in masks or () for mask in read_object_masks(path)],
    }
    prompts = list(map(_parse_prompt_json, prompt_texts or ()))
    if negative_points:
        if not any(keywords.values()) or max(len(keywords["box"]), len(keywords["mask"])) > 1:
            message = (
                "requires the --point, --box or --mask of one object; for several, use --prompt"
            )
            raise typer.BadParameter(message, param_hint="--negative-point")
        negative = [_parse_coordinates(text, 2, "--negative-point") for text in negative_points]
        prompts.insert(0, Prompt(keywords["point"], negative, keywords["box"], keywords["mask"]))
        keywords = {}
    return {name: values for name, values in (keywords | {"prompt": prompts}).items() if values}


def _parse_prompt_json(text: str) -> Prompt:
    try:
        values = json.loads(text)
    except ValueError as error:
        message = f"expected JSON such as {_PROMPT_EXAMPLE}, got {text!r}: {error}"
        raise typer.BadParameter(message, param_hint="--prompt") from error
    return Prompt.from_dict(values, allows_mask_file=True)


def _parse_coordinates(text: str, count: int, option: str) -> tuple[float, ...]:
    numbers = parse_numbers(text) or ()
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise typer.BadParameter(f"expected {count} coordinates, got {text!r}", param_hint=option)
    return numbers


def parse_numbers(text: str) -> tuple[float, ...] | None:
    """Parse numbers separated by commas or spaces, ignoring brackets. Return None for other text."""
    try:
        return tuple(map(float, re.findall(r"[^\s,;()\[\]]+", text))) or None
    except ValueError:
        return None


def parse_size(text: str, option: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT into (height, width)."""
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal() and int(width) and int(height)):
        raise typer.BadParameter(f"expected WIDTHxHEIGHT, got {text!r}", param_hint=option)
    return int(height), int(width)
