"""Per-frame detection and tracking, shared by live streams and recordings."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.pipelines.background_stage import BackgroundStage
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.depth_stage import segment_with_depth
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.recognition.voting import vote_classes
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.prompt import map_prompt_to_crop
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.video.tracking.edits import TargetEdit, TargetEdits
from tokencut_rt.runtime.video.tracking.engine_step import EngineStep, Inference
from tokencut_rt.runtime.video.tracking.follower import Follower
from tokencut_rt.runtime.video.tracking.following_step import follow_targets
from tokencut_rt.runtime.video.tracking.frame_view import FrameView, embed_objects
from tokencut_rt.runtime.video.tracking.motion_cut import MotionCut
from tokencut_rt.runtime.video.tracking.scene_change import SceneChangeDetector
from tokencut_rt.runtime.video.tracking.stabiliser import MaskStabiliser
from tokencut_rt.runtime.video.tracking.tracker import Observations, Track, Tracker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackedObjects:
    detections: Detections
    tracks: Sequence[Track]  # one for each detection
    followed_ids: tuple[int, ...] = ()

    @property
    def ids(self) -> np.ndarray:
        """Each detection's id, which is 0 until a later frame confirms its track."""
        return np.array([track.id for track in self.tracks], int)

    def select_confirmed(self) -> tuple[Detections, np.ndarray]:
        """Return the detections whose tracks have an id by now, and those ids."""
        ids = self.ids
        return (self.detections, ids) if ids.all() else (self.detections[ids > 0], ids[ids > 0])


class SequenceProcessor:
    """Follows the targets that a job's prompts selected or, with no targets, tracks all detections.

    A frame takes two steps. `run_engine_step` may run ahead, on another thread, and batched with
    other sequences. `update_tracks` then takes the frames in order.
    """

    def __init__(self, pipeline: Pipeline, motion: bool = False) -> None:
        self._pipeline = pipeline
        self._background = BackgroundStage(pipeline)
        self._uses_detector = pipeline.segmenter.predicts_instances
        self.motion_cut = MotionCut(pipeline) if motion else None
        self.edits = TargetEdits()
        self._tracker = Tracker(requires_confirmation=self._uses_detector)
        self._follower = Follower(self._tracker)
        self._scene_detector = SceneChangeDetector()
        self._stabiliser = MaskStabiliser(pipeline.settings)
        self._reports_detections = True  # instead of the targets, of which there may be none

    def clear_targets(self, resumes_detection: bool = True) -> None:
        """Stop following. Unless it `resumes_detection`, report no object until the next prompt."""
        for object_id in list(self._follower.targets):
            self._follower.remove_target(object_id)
        if not self._reports_detections:
            self._reset_cut()
        self._reports_detections = resumes_detection

    @property
    def engine_step(self) -> EngineStep:
        """What the engine step should compute for the next frame, if that has no prompts."""
        if self._uses_detector or self._follower.targets:
            return EngineStep.OUTPUTS
        if self.motion_cut:
            return EngineStep.NOTHING
        return EngineStep.CUT if self._pipeline.engine.gpu else EngineStep.OUTPUTS

    def add_warm_start(self, job: ImageJob) -> ImageJob:
        """Return `job` with the previous frame's eigenvector as the solver's start."""
        if self._stabiliser.settings is not self._pipeline.settings:  # `configure` was called
            self._stabiliser = MaskStabiliser(self._pipeline.settings)
        return replace(
            job, initial_vector=self._stabiliser.get_initial_vector(job.geometry.grid_hw)
        )

    def update_tracks(
        self, job: ImageJob, frame: Frame, time_seconds: float, inference: Inference = None
    ) -> TrackedObjects:
        """Track the objects in `job`. `frame` is its frame before any ROI crop.

        `time_seconds` is the frame's time in the sequence. `inference` is what the engine step
        computed; the engine runs here if that is not what this frame needs.
        """
        job.stopwatch.restart_lap()
        edits = [edit for edit in self.edits.start_frame() if _is_in_region(edit, job, frame)]
        if self._start_frame(job, frame, time_seconds) and isinstance(inference, GridDetections):
            inference = None  # its warm start came from the previous scene
        if job.prompts or edits or self._follower.targets:
            tracked = self._follow_targets(job, self._get_outputs(job, inference), edits)
        elif self._reports_detections:
            job = self._background.attach_background(job, frame, time_seconds)
            tracked = self._track_detections(job, inference)
        else:
            attention = np.zeros(job.geometry.grid_hw, np.float32)
            nothing = GridDetections.from_objects([], attention, None)
            tracked = TrackedObjects(self._create_result(job, nothing), ())
        self.edits.finish_frame(tracked.detections, tracked.ids, tracked.followed_ids)
        return tracked

    def _start_frame(self, job: ImageJob, frame: Frame, time_seconds: float) -> bool:
        """Advance the tracker to `frame`, and return whether that starts a new scene."""
        change, (height, width) = self._scene_detector.compare_frame(frame), frame.size_hw
        long_side = max(height, width)
        bounds = np.divide(job.crop.xyxy if job.crop else (0, 0, width, height), long_side)
        shift = np.array(
            [change.shift[0] * width / long_side, change.shift[1] * height / long_side]
        )
        self._tracker.start_frame(time_seconds, bounds, shift, change.changes_exposure)
        if change.is_cut:
            self._reset_cut()
            self._tracker.reset_scene()
            for target in self._follower.targets.values():
                target.has_left = False
        return change.is_cut

    def _get_outputs(self, job: ImageJob, inference: Inference) -> EngineOutputs:
        if inference is None or isinstance(inference, GridDetections):
            return self._pipeline.run_engine(job)
        return inference

    def _track_detections(self, job: ImageJob, inference: Inference) -> TrackedObjects:
        pipeline, tracker = self._pipeline, self._tracker
        if self._uses_detector:
            detections = pipeline.select_objects(self._get_outputs(job, inference), job)
        else:
            detections = self._run_stabilised_cut(job, inference)
        result = self._create_result(job, detections)
        embeddings = embed_objects(pipeline, result.descriptors, len(result))
        seen = Observations(result.xyxy / max(result.size_wh), embeddings)
        tracks, is_confirmed = tracker.update_tracks(seen, tracker.match_tracks(seen))
        _vote_classes(result, tracks)
        if (classes := pipeline.settings.classes) is not None:  # by the voted names
            rows = np.flatnonzero([name in classes for name in result.class_names])
            rows = rows[: pipeline.settings.max_objects]
            result, tracks, is_confirmed = (
                result[rows],
                [tracks[i] for i in rows],
                is_confirmed[rows],
            )
        for track, can_report in zip(tracks, is_confirmed.tolist(), strict=True):
            if can_report and not track.id:
                track.id = self.edits.create_id()
        return TrackedObjects(result, tracks)

    def _run_stabilised_cut(self, job: ImageJob, inference: Inference) -> GridDetections:
        job = self.add_warm_start(job)
        if isinstance(inference, GridDetections):
            candidates = inference
        elif inference is None or self.engine_step is not EngineStep.OUTPUTS:
            candidates = (self.motion_cut or self._pipeline).detect_candidates(job)
        else:
            candidates = self._pipeline.decode_outputs(inference, job)
        detections = self._stabiliser.apply_hysteresis(candidates, job.ignored_patches)
        if job.depth is None:
            return detections
        return segment_with_depth(job, {}, detections, self._pipeline.segmenter)

    def _follow_targets(
        self, job: ImageJob, outputs: EngineOutputs, edits: Sequence[TargetEdit]
    ) -> TrackedObjects:
        with self._pipeline.select_device():
            view, targets = FrameView(self._pipeline, job, outputs), self._follower.targets
            result, ids = follow_targets(self._follower, view, edits, self.edits.create_id)
        self._reports_detections = False
        tracks = [targets[object_id].track for object_id in ids]
        _vote_classes(result, tracks)
        return TrackedObjects(result, tracks, tuple(targets))

    def _create_result(self, job: ImageJob, detections: GridDetections) -> Detections:
        with self._pipeline.select_device():
            return self._pipeline.postprocess_detections(job, detections)

    def _reset_cut(self) -> None:
        self._stabiliser = MaskStabiliser(self._pipeline.settings)
        if self.motion_cut:
            self.motion_cut.previous_pixels = None


def _is_in_region(edit: TargetEdit, job: ImageJob, frame: Frame) -> bool:
    """Log an invalid prompt, because the thread that queued it cannot receive an exception."""
    try:
        if edit.prompt:
            map_prompt_to_crop(edit.prompt, frame.size_hw, job.crop)
    except TokenCutError as error:
        log.warning("%s; the prompt is dropped", error)
        return False
    return True


def _vote_classes(result: Detections, tracks: Sequence[Track]) -> None:
    """Replace the classes of this frame's `result` with those of its `tracks`."""
    if result.matches:
        result.matches = vote_classes([track.votes for track in tracks], result.matches)
