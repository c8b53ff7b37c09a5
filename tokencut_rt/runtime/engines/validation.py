"""The comparison with float32 that every reduced-precision or GPU engine must pass before use."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from tokencut_rt.errors import TokenCutError
from tokencut_rt.models.cache import hash_file
from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines.onnx_runner import open_onnx
from tokencut_rt.runtime.recognition.pooling import pool_descriptors
from tokencut_rt.runtime.structures import engine_outputs
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs, build_outputs

PROBE_HW = (200, 232)  # not a multiple of the patch size, so that padding is tested
# The largest RMS error of an output, relative to its standard deviation. A broken engine is near 1.
_MAX_RELATIVE_ERROR = {"fp32": 0.01, "fp16": 0.05, "bf16": 0.15, "int8": 0.3}
# Rounding can change the detector's ranking, so the reference's top mask may match any candidate.
# NMS keeps a candidate with an IoU of at least 0.5 with each one that it suppresses.
_MIN_MASK_IOU = 0.3
# Scores depend on thresholded masks, so rounding moves them in steps, in any precision.
_COMPARED_SCORE_COUNT = 5
_SCORE_TOLERANCE = 0.15
_MIN_SCORE_SUM = 0.2
_MIN_VARIANCE = 1e-12  # every descriptor is 0 if every mask is empty


def create_probe_frames(size_hw: tuple[int, int] = PROBE_HW) -> np.ndarray:
    """Draw a textured disc on a gradient and a striped box on a checkerboard, as uint8 (2, H, W, 3)."""
    y, x = np.indices(size_hw)
    y, x = y * PROBE_HW[0] // size_hw[0], x * PROBE_HW[1] // size_hw[1]
    gradient = np.stack([x, y, 255 - y], axis=2)
    disc = np.stack([230 - x % 24 * 4, 60 + y % 16 * 6, (x + y) % 64], axis=2)
    in_disc = (x - 120) ** 2 + (y - 96) ** 2 < 60**2
    board = np.where(((x // 29 + y // 25) % 2 == 0)[..., None], (190, 180, 160), (150, 145, 130))
    box = np.stack([20 + y % 12 * 5, 90 + x % 20 * 7, 220 - y], axis=2)
    in_box = (abs(x - 70) < 42) & (abs(y - 125) < 55)
    scenes = np.where(np.stack([in_disc, in_box])[..., None], [disc, box], [gradient, board])
    noise = np.random.RandomState(0).randint(-12, 13, scenes.shape)
    return (scenes + noise).clip(0, 255).astype(np.uint8)


def create_probe_frame() -> np.ndarray:
    """Draw the first probe frame, as a batch of one."""
    return create_probe_frames()[:1]


def load_reference_outputs(model: Model, size_hw: tuple[int, int]) -> EngineOutputs:
    """Return the cached float32 CPU outputs of `model` for the probe frames at `size_hw`."""

    def write_outputs(path: Path) -> None:
        position = model.position(model.architecture.get_grid_hw(*size_hw))
        run = open_onnx(model.get_onnx_path(), None)
        outputs = run({"frames": create_probe_frames(size_hw), "position": position})
        path.write_bytes(save(dict(zip(model.output_shapes(2, size_hw), outputs, strict=True))))

    cache_key = [model.get_cache_key(), hash_file(Path(__file__)), size_hw]
    arrays = load_file(model.cache.fetch_entry("probe.safetensors", cache_key, write_outputs))
    return build_outputs(arrays, arrays.values())


def compare_outputs(
    engine_name: str, precision: str, actual: EngineOutputs, expected: EngineOutputs
) -> float:
    """Return the largest relative error of any output for any image.

    Raises:
        TokenCutError: An output is not finite, or its error exceeds the limit for `precision`.
    """
    max_error, limit = 0.0, _MAX_RELATIVE_ERROR[precision]
    outputs = engine_outputs.as_array_mapping(actual)
    if "descriptors" in expected:
        # Rounding can reorder the candidates, so they are compared with the engine's other outputs.
        images = (
            engine_outputs.select_image_outputs(actual, i) for i in range(len(actual["masks"]))
        )
        pooled = (pool_descriptors(image, image["masks"] > 0) for image in images)
        expected = expected | {"descriptors": np.array(list(pooled))}
    for name, batch in engine_outputs.as_array_mapping(expected).items():
        for output, reference in zip(outputs[name], batch, strict=True):
            if not np.isfinite(output).all():
                raise TokenCutError(f"output {name!r} of {engine_name} is not finite")
            if not (error := _compute_relative_error(name, output, reference)) <= limit:
                raise TokenCutError(
                    f"output {name!r} of {engine_name} differs from the float32 reference by "
                    f"{error:.0%}; the limit for {precision} is {limit:.0%}"
                )
            max_error = max(max_error, error)
    return max_error


def _compute_relative_error(name: str, actual: np.ndarray, expected: np.ndarray) -> float:
    if name == "scores":
        if (np.diff(actual) > 0).any():
            return 1.0
        actual_sum, expected_sum = (s[:_COMPARED_SCORE_COUNT].sum() for s in (actual, expected))
        error = abs(actual_sum - expected_sum) / max(expected_sum, _MIN_SCORE_SUM)
        return max(0.0, float(error) - _SCORE_TOLERANCE)
    if name == "masks":
        top, candidates = expected[0] > 0, actual > 0
        intersection, union = (candidates & top).sum((1, 2)), (candidates | top).sum((1, 2))
        return 0.0 if not top.any() or (intersection >= _MIN_MASK_IOU * union).any() else 1.0
    if name == "descriptors":  # the histogram's values are much smaller than the tokens'
        pairs = zip(*(np.hsplit(a, [-COLOUR_BIN_COUNT]) for a in (actual, expected)), strict=True)
        return max(_compute_relative_error("tokens", *pair) for pair in pairs)
    # The variance across patches, with a lower bound for frames that have very few patches.
    variance = max(expected.var(0).mean(), 0.1 * expected.var(), _MIN_VARIANCE)
    return float(np.sqrt(((actual - expected) ** 2).mean() / variance))


def run_unbatched(run: Callable[[np.ndarray], EngineOutputs], frames: np.ndarray) -> EngineOutputs:
    """Call `run` on each frame as a batch of one, and concatenate the outputs."""
    outputs = [engine_outputs.as_array_mapping(run(frame[None])) for frame in frames]
    names = outputs[0].keys()
    return build_outputs(names, (np.concatenate([o[name] for o in outputs]) for name in names))
