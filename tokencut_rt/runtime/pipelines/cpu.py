"""The pipeline on the CPU, which runs the stages of one image at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.engines.base import Engine
from tokencut_rt.runtime.pipelines.base import PendingBatch, Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.result import DetectionsOrError, add_error_source


class CpuPipeline(Pipeline):
    def __init__(self, engine: Engine, settings: Settings) -> None:
        from tokencut_rt.kernels.cpu import CpuKernels

        super().__init__(engine, CpuKernels(settings.thread_count), settings)

    def submit_batch(self, jobs: Sequence[ImageJob]) -> PendingBatch:
        return lambda: [self._run_job(job) for job in jobs]

    def compute_keys(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._wrap_engine_errors():
            return [self.engine.compute_keys(image[None])[0] for image in images]

    def run_engine(self, job: ImageJob) -> EngineOutputs:
        with self._wrap_engine_errors():
            return super().run_engine(job)

    def detect_candidates(self, job: ImageJob) -> GridDetections:
        return self.decode_outputs(self.run_engine(job), job)

    @contextmanager
    def _wrap_engine_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:  # both are raised for a failed allocation
            reason = str(error).strip().rpartition("\n")[2] or "out of memory"
            raise TokenCutError(f"{self.engine} failed: {reason}") from error

    def _run_job(self, job: ImageJob) -> DetectionsOrError:
        job.stopwatch.restart_lap()
        try:
            return self.create_detections(job, self.run_engine(job))
        except TokenCutError as error:
            return add_error_source(job.source, error)
