"""Validation of the single-file model against the Python runtime.

It has two stages, so that the rounding errors of a reduced precision neither cause nor hide a
failure. First, the file's backbone outputs must be close to the runtime's. Second, the file's
objects must match those that the runtime computes from the file's backbone outputs.
"""

from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import TokenCutError
from tokencut_rt.export.graph.assembly import InputSpec, SingleFileModel
from tokencut_rt.runtime.engines.openvino_core import open_onnx
from tokencut_rt.runtime.engines.validation import compare_outputs, create_probe_frames
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.recognition.classifier import SCORE_EXPONENT
from tokencut_rt.runtime.structures.boxes import compute_box_iou, compute_mask_iou
from tokencut_rt.runtime.structures.engine_outputs import (
    as_array_mapping,
    build_outputs,
    select_image_outputs,
)
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.resampling import resize_bilinear
from tokencut_rt.runtime.structures.result import Detections

# The tolerances allow for rounding that moves a patch across a threshold.
_MIN_BOX_IOU = 0.9
_MAX_BOX_ERROR_FRACTION = 0.01  # of the frame's long side, for a box too small to compare by IoU
_MIN_MASK_IOU = 0.7
_MAX_SIMILARITY_ERROR = 0.03  # relative to the threshold of a match
_MAX_SCORE_ERROR = 0.02


def validate_single_file(
    path: Path,
    model: SingleFileModel,
    spec: InputSpec,
    geometry: Geometry,
    precision: str,
    cut: TokenCut,
) -> None:
    """Raise TokenCutError unless `model`, saved at `path`, agrees with the float32 CPU `cut`."""
    run = open_onnx(path, cut.settings.threads, extra_outputs=list(model.engine_outputs.values()))
    names, pipeline = [output.name for output in model.onnx.graph.output], cut.pipeline
    probes = create_probe_frames(spec.size_hw)
    resized = np.stack([Frame(probe).to_rgb(geometry.input_hw) for probe in probes])
    runtime_outputs = as_array_mapping(cut.engine.run(resized))
    for start in range(0, len(probes), spec.batch):
        indices = (start + np.arange(spec.batch)) % len(probes)
        results = run({"frames": spec.convert_frames(probes[indices])})
        outputs = build_outputs(model.engine_outputs, results[len(names) :])
        reference = build_outputs(outputs, (runtime_outputs[name][indices] for name in outputs))
        compare_outputs("the exported file", precision, outputs, reference)
        for row, index in enumerate(indices.tolist()):
            job = ImageJob(Frame(probes[index]), geometry, Stopwatch())
            detections = pipeline.filter_detections(select_image_outputs(outputs, row), job)
            expected = pipeline.postprocess_detections(job, detections)
            actual = {name: values[row] for name, values in zip(names, results, strict=False)}
            if mismatch := _describe_mismatch(actual, expected, cut.settings.min_confidence):
                raise TokenCutError(f"the exported file {mismatch}, so it was not written")


def _describe_mismatch(
    actual: dict[str, np.ndarray], expected: Detections, min_confidence: float
) -> str | None:
    """Describe the first difference between one frame's `actual` outputs and the `expected` objects.

    An object whose score is within the tolerance of `min_confidence` may be missing from either.
    """
    if names := [name for name, values in actual.items() if not np.isfinite(values).all()]:
        return f"gives non-finite {names[0]}"
    boxes, scores = actual["boxes"], actual["scores"]
    if (np.diff(scores) > 0).any():
        return "gives scores that are not in descending order"
    box_errors = abs(boxes[:, None] - expected.xyxy).max(2) / max(expected.size_wh)
    is_match = compute_box_iou(boxes, expected.xyxy) >= _MIN_BOX_IOU
    is_match |= box_errors <= _MAX_BOX_ERROR_FRACTION
    is_match &= abs(scores[:, None] - expected.confidence) <= _MAX_SCORE_ERROR
    is_match &= scores[:, None] > 0
    rows, indices = linear_sum_assignment(np.where(is_match, box_errors - 1, 0))
    matches = {row: index for row, index in zip(rows, indices, strict=True) if is_match[row, index]}
    min_score = min_confidence + _MAX_SCORE_ERROR
    extra = np.setdiff1d(np.flatnonzero(scores > min_score), list(matches))
    confident = np.flatnonzero(expected.confidence > min_score)
    missing = np.setdiff1d(confident, list(matches.values()))
    if len(extra) or len(missing):
        return (
            f"gives {_describe_object(boxes, scores, extra)} where the runtime gives "
            f"{_describe_object(expected.xyxy, expected.confidence, missing)}"
        )
    for row, index in matches.items():
        mask = resize_bilinear(actual["masks"][row], expected.geometry.source_hw) > 0
        if (iou := compute_mask_iou(mask, expected[index].mask)) < _MIN_MASK_IOU:
            return f"gives a mask whose IoU with the runtime's is {iou:.2f}"
        if expected.matches:
            ids = int(actual["class_ids"][row]), int(expected.class_ids[index])
            class_scores = actual["class_scores"][row], expected.class_scores[index]
            if not _is_same_match(ids, np.array(class_scores, float)):
                return (
                    f"gives class {ids[0]} with score {class_scores[0]:.3g} where the runtime "
                    f"gives class {ids[1]} with score {class_scores[1]:.3g}"
                )
    return None


def _is_same_match(class_ids: tuple[int, int], scores: np.ndarray) -> bool:
    """Compare the similarities behind two `scores`, which are near 0 for most probe objects."""
    ratios = (scores / np.maximum(1 - scores, 1e-6)).clip(0) ** (1 / SCORE_EXPONENT)
    is_borderline = abs(ratios[1] - 1) <= _MAX_SIMILARITY_ERROR
    is_same_class = class_ids[0] == class_ids[1] or is_borderline
    return bool(is_same_class and np.ptp(ratios) <= _MAX_SIMILARITY_ERROR)


def _describe_object(boxes: np.ndarray, scores: np.ndarray, indices: np.ndarray) -> str:
    if not len(indices):
        return "no object"
    return f"the box {boxes[indices[0]].tolist()} with score {scores[indices[0]]:.3f}"
