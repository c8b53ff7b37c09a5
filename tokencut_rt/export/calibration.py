"""int8 calibration on a user's images, for this machine's cache or for one export."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tokencut_rt.errors import SettingsError
from tokencut_rt.io.samples import ImageSampler, ProgressCallback
from tokencut_rt.models.calibrator import calibrate_model
from tokencut_rt.models.model import MANIFEST_NAME, open_model
from tokencut_rt.runtime.engines.openvino_core import open_onnx
from tokencut_rt.runtime.settings import PathLike, Settings

MAX_IMAGE_COUNT = 200


@contextmanager
def calibrate_backbone(
    settings: Settings,
    images: PathLike | Iterable[object],
    in_cache: bool,
    progress: ProgressCallback | None,
) -> Iterator[tuple[PathLike, int]]:
    """Calibrate on `images`. Yield the `backbone` setting to use, and the count of unreadable images.

    Unless the calibration is stored `in_cache`, the backbone is a temporary exported directory.
    """
    model = open_model(settings.backbone, settings.heads)
    if in_cache and model.cache.export_directory:
        raise SettingsError(
            f"backbone={settings.backbone} is an exported directory, whose calibration takes "
            "precedence over the cache's: pass --out to store a new one"
        )
    patch, pixel_range = model.architecture.patch, settings.pixel_range
    frames = ImageSampler(
        images, None, MAX_IMAGE_COUNT, settings.size, patch, progress, pixel_range
    )
    load_onnx = partial(open_onnx, threads=settings.threads)
    if in_cache:
        calibrate_model(model, frames, load_onnx)
        yield settings.backbone, frames.failure_count
        return
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, model.weights_path.name).symlink_to(model.weights_path.resolve())
        Path(directory, MANIFEST_NAME).write_text(model.format_manifest(), "utf-8")
        calibrate_model(model, frames, load_onnx, Path(directory))
        yield Path(directory), frames.failure_count
