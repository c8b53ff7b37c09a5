"""Reading of the `background` setting."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.decoding.scaling import PixelScaler
from tokencut_rt.io.sources.images import get_image_name, is_path, to_frame
from tokencut_rt.io.sources.paths import list_images
from tokencut_rt.runtime.background.models import (
    MAX_BACKGROUND_IMAGES,
    BackgroundImages,
    SourceBackground,
)
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry


def open_background(
    pipeline: Pipeline, settings: Settings
) -> Callable[[], SourceBackground] | None:
    """Read `settings.background`, and return the function that creates each source's background."""
    value, detector = settings.background, pipeline.engine.model.detector
    if value is None or detector is None:
        return None
    if isinstance(value, str) and value == "auto":
        return partial(SourceBackground, None, detector)
    images = list(islice(_iter_images(value), MAX_BACKGROUND_IMAGES + 1))
    if not 0 < len(images) <= MAX_BACKGROUND_IMAGES:
        raise SettingsError(
            f"background must have from 1 to {MAX_BACKGROUND_IMAGES} images, got "
            f"{'more' if images else 'none'}"
        )

    def run_engine(frame: Frame, geometry: Geometry) -> EngineOutputs:
        return pipeline.run_engine(ImageJob(frame, geometry, Stopwatch()))

    frames = [_read_frame(image, settings) for image in images]
    return partial(SourceBackground, BackgroundImages(frames, detector, run_engine), detector)


def _iter_images(value: object) -> Iterator[object]:
    is_stack = len(getattr(value, "shape", ())) == 4
    for item in value if is_stack or isinstance(value, list | tuple) else [value]:  # type: ignore[attr-defined]
        is_directory = is_path(item) and os.path.isdir(os.path.expanduser(item))
        yield from list_images(Path(item).expanduser()) if is_directory else [item]


def _read_frame(image: object, settings: Settings) -> Frame:
    """Return a private host copy of `image`, because a camera loop reuses its array."""
    try:
        return Frame(to_frame(image, "rgb", PixelScaler(settings.pixel_range)).to_rgb().copy())
    except TokenCutError as error:
        name = get_image_name(image) or f"of type {type(image).__name__}"
        raise SettingsError(f"background {name} cannot be read: {error}") from error
