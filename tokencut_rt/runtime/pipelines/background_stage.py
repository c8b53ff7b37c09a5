"""The attachment of a source's background to its jobs."""

from dataclasses import replace

from tokencut_rt.runtime.background.models import SourceBackground
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.structures.frame import Frame


class BackgroundStage:
    """Holds one source's background state, which restarts when `configure` sets a new background."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._state: tuple[object, SourceBackground] | None = None  # after the factory that made it

    def attach_background(
        self, job: ImageJob, frame: Frame, time_seconds: float | None = None
    ) -> ImageJob:
        """Return `job` with the background of its uncropped `frame`. A prompted job gets none."""
        create_background = self._pipeline.create_background
        if create_background is None or job.prompts:
            return job
        if not ((state := self._state) and state[0] is create_background):
            state = self._state = create_background, create_background()
        box = job.crop.xyxy if job.crop else None
        view = state[1].create_view(frame, box, job.geometry, time_seconds)
        job.stopwatch.record_lap("background")
        return replace(job, background=view)
