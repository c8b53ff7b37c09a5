"""Decorators that add the settings of `TokenCut` to a command as options."""

import os
from collections.abc import Callable, Iterable
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from tokencut_rt.cli.options import parse_numbers
from tokencut_rt.models.backbones import BACKBONES
from tokencut_rt.runtime.settings import CHOICES, PRESETS, Settings
from tokencut_rt.runtime.video.flow.fusion import FUSIONS
from tokencut_rt.runtime.video.offline.settings import VideoSettings

_REGION_HELP = "A box LEFT,TOP,RIGHT,BOTTOM, a polygon X,Y,X,Y,X,Y... or a mask file. Repeatable."
_SETTINGS_OPTIONS: dict[str, tuple[type, str]] = {
    "preset": (str, f"One of {', '.join(PRESETS)}."),
    "engine": (str, "The inference engine."),
    "precision": (str, "The backbone's numeric precision."),
    "device": (str, "auto, cpu, cuda or cuda:N."),
    "threads": (int, "The CPU thread limit. Defaults to all cores."),
    "backbone": (str, f"{', '.join(BACKBONES)}, a hub name, a safetensors file or an export."),
    "heads": (int, "The attention head count, if the checkpoint does not store it."),
    "size": (str, "The long side in pixels, native or auto."),
    "tile_size": (int, "The side in pixels of overlapping tiles, to find small objects in images."),
    "tau": (float, "The cosine similarity above which two patches are connected."),
    "method": (str, "The segmentation method."),
    "detector": (str, "A file from `tokencut train`. Defaults to the bundled detector."),
    "rank": (str, "The order of the detector's objects."),
    "prior": (str, "auto, unionseg, unioncut, none, or a head from `tokencut fit`."),
    "refine": (str, "The mask refinement."),
    "max_objects": (int, "The maximum number of objects per image."),
    "split": (str, "The rule that bipartitions the eigenvector."),
    "solver": (str, "The eigensolver."),
    "min_confidence": (float, "The confidence below which objects are discarded."),
    "min_area": (int, "The number of pixels in a mask below which its object is discarded."),
    "max_area": (int, "The number of pixels in a mask above which its object is discarded."),
    "background": (
        list[str],
        "For a fixed camera: an image or a directory of the empty scene (repeatable), or auto.",
    ),
    "roi": (list[str], f"The region to crop and search. {_REGION_HELP}"),
    "ignore": (list[str], f"A region to exclude. {_REGION_HELP}"),
    "gallery": (str, "A gallery file, or a directory with a subdirectory of images per class."),
    "classes": (list[str], "A class of the gallery to report. Repeatable."),
    "pixel_range": (str, "LOW,HIGH: black and white in images with more than 8 bits per channel."),
    "depth_range": (str, "NEAR,FAR: with depth, report only the objects in this range, in metres."),
    "gripper_width": (float, "The gripper's maximum opening in metres. No grasp is wider."),
}
_VIDEO_OPTIONS: dict[str, tuple[type, str]] = {
    "flow": (
        str,
        "dis, dis-fine, a RAFT- or ARFlow-style ONNX file, or a directory of .flo files.",
    ),
    "fusion": (str, f"The fusion of appearance and flow: auto, {', '.join(FUSIONS)}."),
    "gap": (int, "The distance in frames over which flow is measured."),
    "graph": (str, "video: one graph for each window; frame: one for each frame."),
    "window": (int, "The number of frames in a window."),
    "margin": (float, "The minimum appearance score of a boundary patch, from 0 to under 1."),
}


def _add_options(
    parameter: str,
    options: dict[str, tuple[type, str]],
    validate: Callable[..., object],
    command: Callable[..., None],
) -> Callable[..., None]:
    """Replace `parameter` of `command` by `options`. It then receives a dict of those that were set."""

    @wraps(command)
    def run_command(**arguments: object) -> None:
        values = {name: value for name in options if (value := arguments.pop(name)) is not None}
        keywords = {name: _parse_value(name, value) for name, value in values.items()}
        validate(**keywords)  # report usage errors before any work starts
        command(**{parameter: keywords}, **arguments)

    parameters = [p for p in signature(command).parameters.values() if p.name != parameter]
    for name, (option_type, text) in options.items():
        if name in CHOICES:
            text += f" One of {', '.join(choice or 'none' for choice in CHOICES[name])}."
        option = typer.Option(help=text, rich_help_panel=parameter.capitalize())
        hint = Annotated[option_type | None, option]  # type: ignore[valid-type]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint))
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {p.name: p.annotation for p in parameters}
    return run_command


with_settings = partial(_add_options, "settings", _SETTINGS_OPTIONS, Settings.from_preset)
with_video_settings = partial(_add_options, "video", _VIDEO_OPTIONS, VideoSettings)


def with_selected_settings(names: Iterable[str], preset: str) -> Callable[..., Callable[..., None]]:
    """Return a `with_settings` for a command that has a fixed `preset` and accepts only `names`."""
    options = {name: _SETTINGS_OPTIONS[name] for name in names}
    return partial(_add_options, "settings", options, partial(Settings.from_preset, preset))


def _parse_value(name: str, value: Any) -> object:
    if name == "size" and value.isdecimal():
        return int(value)
    if name == "classes":
        return value or None
    if name in ("roi", "ignore"):
        return [_parse_region(text) for text in value] or None
    if name == "background":
        return value[0] if len(value) == 1 else list(value) or None
    if name in ("pixel_range", "depth_range"):
        return parse_numbers(value) or value
    return None if name in ("prior", "refine") and value == "none" else value


def _parse_region(text: str) -> object:
    """Parse a box or a polygon's vertices. Return any other text unchanged, as a file path."""
    numbers = None if os.path.exists(text) else parse_numbers(text)
    if numbers and len(numbers) > 4 and len(numbers) % 2 == 0:
        return list(zip(numbers[::2], numbers[1::2], strict=True))
    return numbers or text
