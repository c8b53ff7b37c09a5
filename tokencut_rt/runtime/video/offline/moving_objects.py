"""Motion segmentation with the detector: one mask per frame, of the objects that move.

Each frame first gets the union of the detector's masks that best covers its motion. A model of
appearance, fitted to those masks over a window, then corrects them: a limb pauses, and flow fails on
textureless surfaces, but neither lasts.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

import numpy as np

from tokencut_rt.runtime.detector.candidates import (
    crop_candidates,
    get_objectness_map,
    get_salience_map,
)
from tokencut_rt.runtime.detector.selection import remove_small_regions
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.overlap import run_engine_ahead
from tokencut_rt.runtime.pipelines.recognition_stage import recognise_objects
from tokencut_rt.runtime.priors.linear import sigmoid
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.video_result import VideoDetections
from tokencut_rt.runtime.video.flow.residual import estimate_motion_probability
from tokencut_rt.runtime.video.offline.frames import VideoFrame
from tokencut_rt.runtime.video.tracking.frame_view import FrameView
from tokencut_rt.runtime.video.tracking.mask_fusion import (
    fuse_labels,
    penalise_distance,
    upsample_to_cells,
)
from tokencut_rt.runtime.video.tracking.propagation import RidgeModel, gather_unit_keys
from tokencut_rt.runtime.video.tracking.sighting import LOGIT_SCALE, Sighting

_MAX_CANDIDATES = 20
_MIN_CANDIDATE_SCORE = 0.1
_MIN_MEAN_VOTE = 0.2  # inside a mask that counts as moving
_MAX_TRAINING_FRAMES = 10  # of a window, so that a long one costs no more per frame
# The following constants were tuned on DAVIS.
_SCORE_EXPONENT = 0.5  # weights a mask's confidence against its IoU with the votes
_SALIENCE_EXPONENT = 0.5  # smoke, spray and flickering screens move too, but are less salient
_SATURATION_QUANTILE = 0.9  # of the votes inside moving masks; higher votes are clipped to 1
_MIN_IOU_GAIN = 0.05  # for a further mask to join the union
_MIN_RELATIVE_VOTE = 0.6  # a further mask's mean vote, relative to the first mask's
_VOTE_WEIGHT = 0.6  # the fraction of a cell's probability that its vote scales
_MASK_THRESHOLD = 0.45  # on a cell's probability


@dataclass(frozen=True)
class _Motion:
    """The objects that move in one frame, judged by that frame alone."""

    sighting: Sighting
    confidence: float
    candidates: LogitCrops
    votes: np.ndarray  # each patch's probability of being on a moving object


def segment_moving_objects(
    frames: Iterable[VideoFrame], pipeline: Pipeline, window_length: int
) -> Iterator[VideoDetections]:
    """Yield each frame's moving objects as one mask, or its single-image result if none moves."""
    inferred = run_engine_ahead(pipeline, frames, attrgetter("job"))
    analysed = (_analyse_frame(pipeline, frame, outputs) for frame, outputs in inferred)
    while window := list(islice(analysed, window_length)):
        examples = [motion.sighting for _, _, motion in window if motion]
        examples = examples[:: max(1, -(-len(examples) // _MAX_TRAINING_FRAMES))]
        model = None
        for frame, view, motion in window:
            frame.job.stopwatch.restart_lap()
            with pipeline.select_device():
                if motion:
                    model = model or _fit_model(examples)
                    moving = _correct_mask(view, motion, model, examples)
                    frame.job.stopwatch.record_lap("motion")
                    moving = recognise_objects(frame.job, view.outputs, moving, pipeline.settings)
                else:
                    moving = pipeline.filter_detections(view.outputs, frame.job)
                result = frame.postprocess_mask(pipeline, moving)
            yield result


def _analyse_frame(
    pipeline: Pipeline, frame: VideoFrame, outputs: EngineOutputs
) -> tuple[VideoFrame, FrameView, _Motion | None]:
    frame.job.stopwatch.restart_lap()
    flow, frame.flow, motion = frame.flow, None, None
    with pipeline.select_device():
        view, objectness = FrameView(pipeline, frame.job, outputs), get_objectness_map(outputs)
        if flow is not None:
            motion = _find_motion(view, estimate_motion_probability(flow, objectness) * objectness)
    frame.job.stopwatch.record_lap("motion")
    is_confident = motion and motion.confidence >= pipeline.settings.min_confidence
    return frame, view, motion if is_confident else None


def _fit_model(examples: Sequence[Sighting]) -> RidgeModel:
    model = RidgeModel(examples[0].labelled)
    model.fit_frames([example.labelled for example in examples])
    return model


def _correct_mask(
    view: FrameView, motion: _Motion, model: RidgeModel, examples: Sequence[Sighting]
) -> GridDetections:
    """Segment the frame with `model`. If that leaves nothing, keep the mask of `motion`."""
    sighting, indices = motion.sighting, np.arange(motion.votes.size)
    labels = model.predict_labels(gather_unit_keys(view.pipeline.kernels, view.keys, indices))
    labels = penalise_distance(labels.reshape(motion.votes.shape), sighting.labelled.distances)
    if (ignored := view.job.ignored_patches) is not None:
        labels[ignored] = 0
    cells = fuse_labels(view, labels, [*examples, sighting], motion.candidates)
    if (mask := cells > 0.5).any():
        logits = LogitCrops.from_dense(LOGIT_SCALE * (cells[None] - 0.5))
        descriptor = view.compute_descriptor(mask)
    else:
        logits = LogitCrops.from_windows([sighting.window], view.cells_hw)
        descriptor = sighting.descriptor
    confidence, descriptors = np.array([motion.confidence], np.float32), np.array([descriptor])
    return GridDetections.from_logits(confidence, logits, motion.votes, None, descriptors)


def _find_motion(view: FrameView, votes: np.ndarray) -> _Motion | None:
    """Greedily build the union of detector masks that best matches `votes`. None if no mask moves."""
    outputs, cell_votes = view.outputs, upsample_to_cells(votes)
    indices, candidates = crop_candidates(outputs, _MIN_CANDIDATE_SCORE, view.job.ignored_patches)
    mean_votes = candidates.sum_weights(cell_votes) / np.maximum(candidates.areas, 1)
    eligible = np.flatnonzero(mean_votes >= _MIN_MEAN_VOTE)[:_MAX_CANDIDATES]
    if not len(eligible):
        return None
    scores, mean_votes = outputs["scores"][indices[eligible]], mean_votes[eligible]
    logits = candidates.select_objects(eligible).to_dense()
    masks = logits > 0
    target = cell_votes * upsample_to_cells(get_salience_map(outputs)) ** _SALIENCE_EXPONENT
    saturation = max(float(np.quantile(target[masks.any(0)], _SATURATION_QUANTILE)), 1e-6)
    target = (target / saturation).clip(0, 1)

    def compute_ious(unions: np.ndarray) -> np.ndarray:
        intersections = np.einsum("nyx,yx->n", unions, target)
        return intersections / (unions.sum((1, 2)) + target.sum() - intersections)

    first = (compute_ious(masks) * scores**_SCORE_EXPONENT).argmax()
    union = remove_small_regions(logits[first])
    others = np.flatnonzero(mean_votes >= _MIN_RELATIVE_VOTE * mean_votes[first])
    while (
        gains := compute_ious(masks[others] | (union > 0)) - compute_ious(union[None] > 0)
    ).max() > _MIN_IOU_GAIN:
        union = np.maximum(union, logits[others[gains.argmax()]])
    cells = sigmoid(union) * (1 - _VOTE_WEIGHT + _VOTE_WEIGHT * target) + (0.5 - _MASK_THRESHOLD)
    if not (cells > 0.5).any():
        return None
    confidence = float(1 - (1 - scores[first]) * (1 - mean_votes[first]))
    return _Motion(Sighting.from_cells(view, cells), confidence, candidates, votes)
