"""Batched execution: jobs are grouped by patch grid, batches overlap, and results keep their order."""

from collections import deque
from collections.abc import Iterable, Iterator

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.pipelines.base import PendingBatch, Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.pipelines.overlap import (
    count_workers,
    create_engine_job,
    defer_error,
    map_in_order,
)
from tokencut_rt.runtime.pipelines.tiling import run_tiled_job
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.result import DetectionsOrError, add_error_source

MAX_QUEUED_BYTES = 256 << 20  # of pixels in batches that are not yet full

Batch = dict[int, ImageJob]  # by index in the input
JobOrError = ImageJob | TokenCutError


def run_in_order(
    pipeline: Pipeline, jobs: Iterable[JobOrError], reuses_buffers: bool = False
) -> Iterator[DetectionsOrError]:
    """Yield each job's result in input order. If `jobs` raises, the earlier results come first.

    `reuses_buffers` says that `jobs` may overwrite an in-memory image once the next is requested.
    """
    if pipeline.settings.tile_size:  # the tiles of one image fill the batches
        return (
            job if isinstance(job, TokenCutError) else run_tiled_job(pipeline, job) for job in jobs
        )
    if pipeline.max_pending_batches > 1 or not count_workers(pipeline):
        return _run_in_batches(pipeline, jobs)
    return _run_with_engine_thread(pipeline, map(_copy_pixels, jobs) if reuses_buffers else jobs)


def _copy_pixels(job: JobOrError) -> JobOrError:
    return job if isinstance(job, TokenCutError) or job.source else job.copy_frames()


def _run_with_engine_thread(
    pipeline: Pipeline, jobs: Iterable[JobOrError]
) -> Iterator[DetectionsOrError]:
    """Overlap a pipeline whose engine is synchronous."""

    def run_engine(job: JobOrError) -> tuple[ImageJob, EngineOutputs] | TokenCutError:
        if isinstance(job, TokenCutError):
            return job
        try:
            return job, pipeline.run_engine(create_engine_job(pipeline, job))
        except TokenCutError as error:
            return add_error_source(job.source, error)

    def is_on_gpu(job: JobOrError) -> bool:  # its download must use the caller's CUDA stream
        return isinstance(job, ImageJob) and job.frame.on_gpu

    for outcome in map_in_order(run_engine, jobs, worker_count=1, runs_inline=is_on_gpu):
        yield (
            outcome if isinstance(outcome, TokenCutError) else pipeline.create_detections(*outcome)
        )


def _run_in_batches(pipeline: Pipeline, jobs: Iterable[JobOrError]) -> Iterator[DetectionsOrError]:
    results: dict[int, DetectionsOrError] = {}
    pending: deque[tuple[list[int], PendingBatch]] = deque()
    input_errors: list[Exception] = []
    next_index = 0

    def collect_results(max_pending: int) -> Iterator[DetectionsOrError]:
        nonlocal next_index
        while len(pending) > max_pending:
            indices, wait = pending.popleft()
            results.update(zip(indices, wait(), strict=True))
        while next_index in results:
            yield results.pop(next_index)
            next_index += 1

    def submit_batches(batches: Iterable[Batch]) -> Iterator[DetectionsOrError]:
        for batch in batches:
            pending.append((list(batch), pipeline.submit_batch(list(batch.values()))))
            yield from collect_results(pipeline.max_pending_batches - 1)

    queue = _BatchQueue(pipeline)
    try:
        for index, job in enumerate(defer_error(jobs, input_errors)):
            if isinstance(job, TokenCutError):
                results[index] = job
            else:
                yield from submit_batches(queue.add_job(index, job))
            yield from submit_batches(queue.pop_batches_before(index + 2 - pipeline.lookahead))
            yield from collect_results(len(pending))
        yield from submit_batches(queue.pop_batches_before(float("inf")))
        yield from collect_results(0)
    finally:
        if pipeline.max_pending_batches > 1:
            for _, wait in pending:  # the GPU may be reading these frames
                wait()
    if input_errors:
        raise input_errors[0]


class _BatchQueue:
    """One incomplete batch for each patch grid."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._batches: dict[tuple[int, int], Batch] = {}  # oldest first
        self._byte_count = 0

    def add_job(self, index: int, job: ImageJob) -> Iterator[Batch]:
        """Add `job` to its batch, and yield that batch if it is now full."""
        batch = self._batches.setdefault(job.geometry.grid_hw, {})
        batch[index] = job
        self._byte_count += _count_bytes(job)
        if len(batch) >= self._pipeline.get_max_batch_size(job):
            yield self._pop_batch(job.geometry.grid_hw)

    def pop_batches_before(self, index: float) -> Iterator[Batch]:
        """Yield the batches that start before `index`, and more while over `MAX_QUEUED_BYTES`."""
        while self._batches:
            grid_hw, oldest = next(iter(self._batches.items()))
            if next(iter(oldest)) >= index and self._byte_count <= MAX_QUEUED_BYTES:
                return
            yield self._pop_batch(grid_hw)

    def _pop_batch(self, grid_hw: tuple[int, int]) -> Batch:
        batch = self._batches.pop(grid_hw)
        self._byte_count -= sum(map(_count_bytes, batch.values()))
        return batch


def _count_bytes(job: ImageJob) -> int:
    guide_bytes = job.guide.pixels.nbytes if job.guide and job.guide is not job.frame else 0
    return job.frame.pixels.nbytes + guide_bytes
