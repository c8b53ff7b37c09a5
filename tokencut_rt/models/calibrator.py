"""Measurement of the activation ranges for static int8 quantisation."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.models.cache import Cache
from tokencut_rt.models.model import Model
from tokencut_rt.models.quantisation.calibration import store_calibration

_RANGE_PERCENTILE = 98  # of the per-frame maxima; high, as clipping costs more than a coarse scale


def calibrate_model(
    model: Model,
    frames: Iterable[np.ndarray],
    open_onnx: Callable[[Path], Callable[[dict[str, np.ndarray]], list[np.ndarray]]],
    output_directory: Path | None = None,
) -> Path:
    """Measure the activation ranges of `model`, store them, and return the calibration's path.

    Args:
        model: The backbone to calibrate.
        frames: uint8 RGB images, each (height, width, 3), at the backbone's input size.
        open_onnx: Loads an ONNX file as a function from its named inputs to its outputs.
        output_directory: Where to store the calibration; by default, in the model's cache.
    """
    from tokencut_rt.models.onnx.engine_graph import build_onnx
    from tokencut_rt.models.onnx.vit_graph import GraphOptions

    graph = build_onnx(model.architecture, model.load_tensors(), GraphOptions(measure_ranges=True))
    layers = [output.name for output in graph.graph.output if output.name != "keys"]
    frame_maxima = []
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "ranges.onnx")).write_bytes(graph.SerializeToString())
        run = open_onnx(path)
        for frame in frames:
            position = model.position(model.architecture.get_grid_hw(*frame.shape[:2]))
            frame_maxima.append(run({"frames": frame[None], "position": position})[: len(layers)])
    if not frame_maxima:
        raise TokenCutError("calibrate must contain at least one readable image, got none")
    ranges = {
        layer: np.percentile(maxima, _RANGE_PERCENTILE, axis=0).astype(np.float16)
        for layer, maxima in zip(layers, zip(*frame_maxima, strict=True), strict=True)
    }
    cache = Cache(output_directory) if output_directory else model.cache
    return store_calibration(cache, model.digest, model.fingerprint, ranges, len(frame_maxima))
