"""`export_model`, which validates the arguments and runs each requested export."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tokencut_rt.errors import SettingsError
from tokencut_rt.export.bundle import BundleWriter, build_cache_entries
from tokencut_rt.export.calibration import calibrate_backbone
from tokencut_rt.io.samples import ProgressCallback
from tokencut_rt.runtime.settings import PathLike, Settings, is_positive_integer, validate_setting
from tokencut_rt.runtime.structures.geometry import check_pixel_limit


@dataclass(frozen=True)
class ExportResult:
    """The result of `export_model`.

    Attributes:
        paths: The files that were written or, with no destination, the cache entries in use.
        failures: The number of calibration images that could not be read.
    """

    paths: list[Path]
    failures: int


def export_model(
    out: PathLike | None = None,
    *,
    onnx: PathLike | None = None,
    plan: PathLike | None = None,
    triton: PathLike | None = None,
    size_wh: tuple[int, int] = (640, 480),
    batch: int = 1,
    channels_first: bool = False,
    motion: bool = False,
    calibrate: PathLike | Iterable[object] | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    **settings: object,
) -> ExportResult:
    """Export a model for offline use, or for use without Python.

    With none of `out`, `onnx`, `plan` and `triton`, build the engine in this machine's cache.

    Args:
        out: A directory for the weights, the ONNX graphs and this machine's engine. Pass it as
            `backbone` to start with no network.
        onnx: A file for the single-file model, which maps frames to boxes, scores and masks. With
            `gallery`, it also names the objects. It is validated against the Python runtime before
            it is written.
        plan: A file for a TensorRT engine of the single-file model.
        triton: A directory for the single-file model and its Triton configuration.
        size_wh: The (width, height) of the frames to build for, in pixels.
        batch: The single-file model's batch size.
        channels_first: Make the single-file model take float32 (batch, 3, H, W) from 0 to 1,
            instead of uint8 (batch, H, W, 3).
        motion: Also build what `stream(motion=True)` uses, in `out` or in the cache.
        calibrate: A directory, glob pattern or list of images, of which up to 200 are used to
            measure the int8 ranges. It makes "int8" the default precision. The calibration goes
            into the destinations or, with none, replaces the one in this machine's cache.
        overwrite: Replace files that were edited, or that an earlier export did not write.
        progress: Wraps the calibration images, as `progress(items, count, description)`.
        **settings: The arguments of `TokenCut`, such as `preset`, `backbone` and `precision`.

    Returns:
        The paths that were written, and the number of unreadable calibration images.

    Raises:
        TokenCutError: An argument is invalid, a destination may not be replaced, or the
            single-file model does not support a setting or disagrees with the runtime.

    Example:
        ```python
        export_model("model/", preset="objects")
        export_model(onnx="main.onnx", size_wh=(1280, 720), precision="fp16")
        ```
    """
    is_size = len(size_wh) == 2 and all(map(is_positive_integer, size_wh))
    validate_setting("size_wh", size_wh, is_size, "(width, height), two positive integers")
    check_pixel_limit(size_wh[1], size_wh[0])
    resolved = Settings.from_preset(**settings)  # type: ignore[arg-type]
    bundle = BundleWriter(out, overwrite) if out else None
    single_file = None
    if onnx or plan or triton:
        # Imported here, because importing `onnx` would slow the start of every program.
        from tokencut_rt.export.end_to_end import SingleFileWriter
        from tokencut_rt.export.graph.assembly import InputSpec

        validate_setting("batch", batch, is_positive_integer(batch), "a positive integer")
        validate_setting("motion", motion, bool(out) or not motion, "False for a single-file model")
        input_spec = InputSpec(int(batch), (int(size_wh[1]), int(size_wh[0])), channels_first)
        single_file = SingleFileWriter(resolved, input_spec, onnx, plan, triton, overwrite)
    elif batch != 1 or channels_first:
        raise SettingsError(
            f"batch={batch} and channels_first={channels_first} apply only to the single-file "
            "model: pass --onnx FILE too"
        )

    paths: list[Path] = []
    failure_count, cache_only = 0, not (bundle or single_file)
    with ExitStack() as stack:
        if calibrate is not None:
            calibration = calibrate_backbone(resolved, calibrate, cache_only, progress)
            backbone, failure_count = stack.enter_context(calibration)
            settings = {"precision": "int8", **settings, "backbone": backbone}
        if single_file:
            paths += single_file.write(settings)
        if bundle:
            paths += bundle.write(build_cache_entries(settings, size_wh, motion))
        if cache_only:
            paths += sorted(build_cache_entries(settings, size_wh, motion).cache.used_entries)
    return ExportResult(paths, failure_count)
