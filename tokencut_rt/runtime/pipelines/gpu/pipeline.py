"""The GPU pipeline: a batch acquires a stream slot, runs its plan, and is decoded on the host."""

import gc
import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import Array, Eigenpair
from tokencut_rt.kernels.cuda.program import SOLVED
from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE
from tokencut_rt.runtime.cut.confidence import compute_confidence
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.engines.base import GpuEngine
from tokencut_rt.runtime.engines.device import GpuOutOfMemoryError
from tokencut_rt.runtime.engines.search_cache import SearchEffort
from tokencut_rt.runtime.engines.tensorrt_builder import MAX_BATCH_SIZE
from tokencut_rt.runtime.engines.validation import create_probe_frames
from tokencut_rt.runtime.pipelines.base import PendingBatch, Pipeline
from tokencut_rt.runtime.pipelines.gpu.execution_plan import GpuExecutionPlan, LastGpuStage, PlanKey
from tokencut_rt.runtime.pipelines.gpu.stream_slots import SHARED_SLOT_COUNT, SlotPool, StreamSlot
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.priors.linear import ForegroundPrior
from tokencut_rt.runtime.refine.refinement import apply_refiner
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import (
    EngineOutputs,
    select_image_outputs,
)
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.result import DetectionsOrError, add_error_source

log = logging.getLogger(__name__)

_MAX_UPLOAD_PIXELS = 4096 * 2304  # a larger host frame is resized before the upload
_MAX_BATCH_BYTES = 128 << 20


class GpuPipeline(Pipeline):
    """The pipeline on a GPU.

    Attributes:
        replayed: Whether the most recent batch ran as the replay of a CUDA graph.
    """

    engine: GpuEngine
    # Web photos have about 30 distinct grids; this lookahead gives a mean batch size of about 9.
    lookahead = 16 * MAX_BATCH_SIZE
    video_batch_size = MAX_BATCH_SIZE // 2
    max_pending_batches = SHARED_SLOT_COUNT
    replayed = False

    def __init__(self, engine: GpuEngine, settings: Settings) -> None:
        super().__init__(engine, engine.gpu.kernels, settings)
        self.gpu = engine.gpu
        self._slots = SlotPool(self.gpu)
        self._batching_enabled = True  # until a batch runs out of memory
        self._lock = threading.RLock()

    def prepare_geometry(
        self, geometry: Geometry, *, batches: bool = False, motion: bool = False
    ) -> None:
        for batch_size in (1, 2) if motion else (1,):  # motion batches a frame with its flow image
            self.engine.prepare_shape(batch_size, geometry.input_hw)
            with self._lock, self.gpu.select_device():
                self._slots.reserve_slot((batch_size, geometry.grid_hw))
        if batches:
            job = ImageJob(Frame(create_probe_frames()[0]), geometry, Stopwatch())
            batch_size = self.get_max_batch_size(job)
            self.engine.tune_kernels(batch_size, geometry.input_hw, SearchEffort.WARMUP)
            # 3 bypasses the reserved slots, so each shared slot gets its context and buffers.
            jobs = [job] * min(3, batch_size)
            for wait in [self.submit_batch(jobs) for _ in range(SHARED_SLOT_COUNT)]:
                wait()

    def get_max_batch_size(self, job: ImageJob) -> int:
        if not self._batching_enabled:
            return 1
        limit_by_bytes = max(1, _MAX_BATCH_BYTES // job.frame.pixels.nbytes)
        return min(limit_by_bytes, self.engine.get_max_batch_size(job.geometry.input_hw))

    def submit_batch(self, jobs: Sequence[ImageJob]) -> PendingBatch:
        if len(jobs) > 1 and not self._prepare_batch(jobs):
            return self._submit_unbatched(jobs)
        for job in jobs:
            job.stopwatch.restart_lap()
        try:
            jobs = [self._prepare_upload(job) for job in jobs]
            slot = self._start_plan(jobs, self._select_last_stage(jobs), fuse_crf=True)
            return partial(self._collect_results, slot, jobs)
        except TokenCutError as error:
            reason, out_of_memory = str(error), isinstance(error, GpuOutOfMemoryError)
        # Outside the handler, the traceback no longer holds the arrays of a partly built plan.
        if out_of_memory:
            gc.collect()
            self.close()
        if len(jobs) == 1:
            return lambda: [add_error_source(jobs[0].source, TokenCutError(reason))]
        if out_of_memory:
            self._batching_enabled = False
            log.warning("a batch of %d exceeds GPU memory, so batching is disabled", len(jobs))
        return self._submit_unbatched(jobs)  # so one invalid frame does not fail the others

    def detect_candidates(self, job: ImageJob) -> GridDetections:
        return self.detect_candidates_batch([job])[0]

    def detect_candidates_batch(self, jobs: Sequence[ImageJob]) -> list[GridDetections]:
        if len(jobs) > 1 and not self._prepare_batch(jobs):
            return super().detect_candidates_batch(jobs)
        jobs = [self._prepare_upload(job) for job in jobs]
        with self._wait_for_plan(
            self._start_plan(jobs, self._select_last_stage(jobs)), jobs
        ) as plan:
            return [self._decode_image(plan, *item, filtered=False) for item in enumerate(jobs)]

    def run_engine(self, job: ImageJob) -> EngineOutputs:
        return self.run_engine_batch([job])[0]

    def run_engine_batch(self, jobs: Sequence[ImageJob]) -> list[EngineOutputs]:
        if len(jobs) > 1 and not self._prepare_batch(jobs):
            return super().run_engine_batch(jobs)
        jobs = [self._prepare_upload(job) for job in jobs]
        if not self.segmenter.predicts_instances:
            return [{"keys": keys} for keys in self._compute_batch_keys(jobs)]
        with self._wait_for_plan(self._start_plan(jobs, LastGpuStage.CANDIDATES), jobs) as plan:
            return plan.copy_detector_outputs()

    def select_device(self) -> AbstractContextManager[None]:
        return self.gpu.select_stream()

    def compute_keys(self, images: Sequence[Array]) -> list[Array]:
        size_hw = Frame(images[0]).size_hw
        geometry = Geometry(size_hw, size_hw, self.engine.model.architecture.patch)
        queue = [ImageJob(Frame(image), geometry, Stopwatch()) for image in images]
        keys: list[Array] = []
        while queue:
            # Try at least 2: the pair that motion uses may have a fixed-shape build.
            jobs = queue[: max(2, self.get_max_batch_size(queue[0]))]
            if len(jobs) > 1 and not self._prepare_batch(jobs):
                jobs = jobs[:1]
            keys += self._compute_batch_keys(jobs)
            del queue[: len(jobs)]
        return keys

    def close(self) -> None:
        with self._lock, self.gpu.select_stream():
            self._slots.release_memory()
            self.engine.release_memory()
            self.gpu.release_cached_memory()

    def _compute_batch_keys(self, jobs: list[ImageJob]) -> list[Array]:
        """Return a device copy of each job's keys, for use inside `select_device()`."""
        slot = self._start_plan(jobs, LastGpuStage.DEVICE_OUTPUTS)
        with self._wait_for_plan(slot, jobs) as plan, self.select_device():
            keys = plan.outputs["keys"].copy()
            self.gpu.stream.synchronize()
            return list(keys)

    def _prepare_batch(self, jobs: Sequence[ImageJob]) -> bool:
        input_hw = jobs[0].geometry.input_hw
        return self._batching_enabled and self.engine.prepare_batch(len(jobs), input_hw)

    def _submit_unbatched(self, jobs: Sequence[ImageJob]) -> PendingBatch:
        return lambda: [result for job in jobs for result in self.submit_batch([job])()]

    def _prepare_upload(self, job: ImageJob) -> ImageJob:
        """Resize a host frame that is too large to upload, and reject a frame on another GPU."""
        if not job.frame.on_gpu:
            return job.resize_frames() if math.prod(job.frame.size_hw) > _MAX_UPLOAD_PIXELS else job
        if (index := job.frame.device_pixels.device.id) != self.gpu.index:
            raise TokenCutError(
                f"image is on GPU {index}, but this TokenCut runs on GPU {self.gpu.index}: "
                f"create it with device={index}"
            )
        return job

    def _select_last_stage(self, jobs: list[ImageJob]) -> LastGpuStage:
        if self.segmenter.predicts_instances:
            return LastGpuStage.CANDIDATES
        for job in jobs:
            if job.prompts or job.depth is not None or job.ignored_patches is not None:
                return LastGpuStage.DEVICE_OUTPUTS
        return (
            LastGpuStage.CUT if self.settings.solver == "lanczos" else LastGpuStage.DEVICE_OUTPUTS
        )

    def _create_plan_key(
        self, jobs: list[ImageJob], last_stage: LastGpuStage, fuse_crf: bool
    ) -> PlanKey:
        geometry, tau, prior_head, crf = jobs[0].geometry, None, None, None
        if last_stage is LastGpuStage.CUT:
            segmenter = self.cut_segmenter
            tau, prior_head = segmenter.tau, segmenter.prior_head
            # Only a single image's plan can include the CRF: a batch has several working sizes.
            has_crf = len(jobs) == 1 and jobs[0].guide and segmenter.settings.refine == "crf"
            if fuse_crf and has_crf and segmenter.supports_fused_kernels:
                crf = replace(geometry, source_hw=geometry.working_hw)
        return PlanKey(len(jobs), geometry.grid_hw, last_stage, tau, prior_head, crf, self.profile)

    def _start_plan(
        self, jobs: list[ImageJob], last_stage: LastGpuStage, fuse_crf: bool = False
    ) -> StreamSlot:
        """Enqueue `jobs` on a slot, which stays busy until `_wait_for_plan` exits."""
        key, start_time = self._create_plan_key(jobs, last_stage, fuse_crf), perf_counter()
        # The depth stage reads the candidates at the default confidence, whatever the setting.
        min_score, caller_stream = min(self.settings.min_confidence, DEFAULT_MIN_CONFIDENCE), None
        with self._lock, self.gpu.select_device():
            if any(job.frame.on_gpu for job in jobs):
                caller_stream = self.gpu.cupy.cuda.get_current_stream()
            slot = self._slots.acquire_slot(key)
            try:
                plan = slot.find_plan(key, jobs)
                if plan and plan.is_captured:
                    plan.start(jobs, caller_stream, min_score)
                else:
                    with self.gpu.select_stream(slot.stream):
                        plan = plan or slot.create_plan(self.engine, key, jobs)
                        plan.start(jobs, caller_stream, min_score)
            except BaseException:
                slot.busy = False
                slot.discard_plan()
                raise
            self.replayed = plan.is_captured
        if not key.profile:
            _record_gpu_lap(start_time, jobs)
        return slot

    @contextmanager
    def _wait_for_plan(self, slot: StreamSlot, jobs: list[ImageJob]) -> Iterator[GpuExecutionPlan]:
        """Wait for the slot's plan, and release the slot on exit, which invalidates its arrays."""
        plan, start_time = slot.plan, perf_counter()
        assert plan
        try:
            with self.gpu.select_device():
                slot.stream.synchronize()
                if plan.key.profile:
                    for job in jobs:
                        job.stopwatch.add_laps(plan.get_stage_times(), len(jobs))
                else:
                    _record_gpu_lap(start_time, jobs)
            for job in jobs:
                job.stopwatch.restart_lap()
            yield plan
        finally:
            slot.busy = False

    def _collect_results(self, slot: StreamSlot, jobs: list[ImageJob]) -> list[DetectionsOrError]:
        results: list[DetectionsOrError] = []
        with self._wait_for_plan(slot, jobs) as plan:
            for index, job in enumerate(jobs):
                job.stopwatch.restart_lap()
                try:
                    detections = self._decode_image(plan, index, job, filtered=True)
                    with self.gpu.select_stream(slot.stream) if job.guide else nullcontext():
                        results.append(self.postprocess_detections(job, detections))
                except TokenCutError as error:
                    results.append(add_error_source(job.source, error))
        return results

    def _decode_image(
        self, plan: GpuExecutionPlan, row: int, job: ImageJob, filtered: bool
    ) -> GridDetections:
        """Run the stages that `plan` omits for batch `row`. `filtered` applies `min_confidence`."""
        decode = self.filter_detections if filtered else self.decode_outputs
        if plan.key.last_stage is LastGpuStage.CANDIDATES:
            return decode(plan.get_detector_outputs(row), job)
        cut = plan.downloaded_cut
        if cut is None or cut.records.item(row)[0] != SOLVED:
            with self.gpu.select_stream(plan.stream):
                return decode(select_image_outputs(plan.outputs, row), job)

        _, step_count, eigenvalue, box = cut.records.item(row)
        segmenter, vector = self.cut_segmenter, cut.vectors[row].copy()
        prior = ForegroundPrior.from_logits(cut.logits[row]) if segmenter.prior_head else None
        if segmenter.supports_fused_kernels:
            masks, heatmap = cut.masks[row : row + 1].copy(), prior.heatmap if prior else None
            confidence = np.array([compute_confidence(eigenvalue, masks[0], prior)], np.float32)
            detections = GridDetections(masks, np.array([box]), confidence, vector, heatmap)
        else:
            assert plan.cut
            pair = Eigenpair(vector.ravel(), eigenvalue, step_count)
            with self.gpu.select_stream(plan.stream):
                keys = plan.outputs["keys"][row]
                graph = PatchGraph(self.kernels, plan.cut.bits[row], plan.cut.counts[row], pair)
                detections = segmenter.segment_keys(
                    keys, plan.key.grid_hw, job.stopwatch, graph=graph, prior=prior
                )
        if filtered:
            detections = detections.filter_by_confidence(self.settings.min_confidence)
        if plan.key.crf and segmenter.supports_fused_kernels and len(detections.masks):
            soft_mask = plan.downloads["soft mask"]
            detections = apply_refiner("crf", detections, job.geometry, lambda coarse: soft_mask)
            job.stopwatch.record_lap("refine")
        return detections


def _record_gpu_lap(start_time: float, jobs: list[ImageJob]) -> None:
    """Divide among `jobs` the host time since `start_time`, spent enqueuing GPU work or waiting."""
    laps = {"gpu": (perf_counter() - start_time) * 1e3}
    for job in jobs:
        job.stopwatch.add_laps(laps, len(jobs))
