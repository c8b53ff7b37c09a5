"""The stages and the CUDA graph for a batch of one patch grid."""

import logging
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import DeviceArray
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.kernels.cuda.crf import FusedCrf
from tokencut_rt.kernels.cuda.fused import CutOutput, FusedCut
from tokencut_rt.kernels.cuda.lanczos import RECORD
from tokencut_rt.runtime.engines.base import Enqueue, GpuEngine
from tokencut_rt.runtime.engines.device import DeviceTensors, Event, Gpu, Stream
from tokencut_rt.runtime.pipelines.gpu.buffers import Buffers
from tokencut_rt.runtime.pipelines.gpu.lazy_outputs import LazyOutputs
from tokencut_rt.runtime.pipelines.gpu.upload import BatchUpload
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.priors.linear import PriorHead
from tokencut_rt.runtime.refine.crf import build_crf_terms
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.logit_crops import MIN_WINDOW_LOGIT, LogitCrops

log = logging.getLogger(__name__)

_CANDIDATE_OUTPUTS = "scores", "patch_scores", "descriptors"


class LastGpuStage(Enum):
    """The last result that a plan computes before the host continues."""

    DEVICE_OUTPUTS = auto()  # the engine's outputs, left on the GPU
    CUT = auto()  # the cut's eigenvector and object, downloaded; its graph is left on the GPU
    CANDIDATES = auto()  # the detector's `_CANDIDATE_OUTPUTS` and confident masks, downloaded


class PlanKey(NamedTuple):
    """Everything that a captured plan depends on, which excludes image sizes and addresses."""

    batch_size: int
    grid_hw: tuple[int, int]
    last_stage: LastGpuStage
    tau: float | None  # None for the detector
    prior_head: PriorHead | None
    crf: Geometry | None = None  # at the working size, if the plan ends with the CRF
    profile: bool = False


class GpuExecutionPlan:
    """The stages for one `PlanKey`. Create and start it inside `gpu.select_stream(stream)`.

    Once it `is_captured`, `gpu.select_device()` is sufficient.
    Its arrays are views of `buffers`, which are sized for `max_batch_size` images of this grid.
    """

    def __init__(
        self,
        engine: GpuEngine,
        stream: Stream,
        buffers: Buffers,
        key: PlanKey,
        max_batch_size: int,
        jobs: Sequence[ImageJob],
    ) -> None:
        self.key, self._gpu, self._engine, self.stream = key, engine.gpu, engine, stream
        headroom = max_batch_size / key.batch_size
        self._allocate = partial(buffers.get_device_array, headroom=headroom)
        self._allocate_pinned = partial(buffers.get_pinned_array, headroom=headroom)
        # No stage may refer to `self`: without a cycle, dropping the plan frees the engine's context.
        self._stages: dict[str, Enqueue] = {}
        self._copies: list[tuple[np.ndarray, DeviceArray]] = []
        self.downloads: dict[str, np.ndarray] = {}  # pinned; the next `start` overwrites them
        self._mask_crops: list[LogitCrops] = []  # pinned too, for each image
        self.cut: FusedCut | None = None
        self.downloaded_cut: CutOutput | None = None  # pinned too, with its records parsed

        guide_hw = key.crf.source_hw if key.crf else None
        self.upload = BatchUpload(self._gpu, buffers, jobs, max_batch_size, guide_hw)
        self._add_backbone()
        if key.last_stage is LastGpuStage.CUT:
            self._add_cut(buffers)
        elif key.last_stage is LastGpuStage.CANDIDATES:
            self._add_candidates()
        if key.crf:
            self._add_crf(key.crf)
        if self._copies:
            self._stages["download"] = partial(_copy_to_host, self._gpu, self._copies, stream)

        event_count = len(self._stages) + 2 if key.profile else 0
        self._events = [self._gpu.cupy.cuda.Event() for _ in range(event_count)]
        self._replay: Enqueue | None = None
        self._run_count, self._min_score = 0, 0.0

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def start(
        self, jobs: Sequence[ImageJob], caller_stream: "Stream | None", min_score: float
    ) -> None:
        """Enqueue all stages. `caller_stream` is the stream that writes any device frames.

        The masks of the detector's candidates are downloaded if their score reaches `min_score`.
        """
        # Capture requires one earlier run. With mixed image sizes, two batches often have the same
        # key by chance and gain little from a graph, so a batch is captured on its third run.
        runs_before_capture = 1 if self.key.batch_size == 1 else 2
        if self._run_count == runs_before_capture and self._engine.can_capture(self._frames):
            self._capture_graph()
        self._run_count += 1
        self._min_score = min_score
        self.upload.stage_jobs(jobs, min_score)
        if self._events:
            self._events[0].record(self.stream)
        self.upload.enqueue_copy(self.stream, caller_stream)
        if self._events:
            self._events[1].record(self.stream)
        if self._replay:
            self._replay()
        else:
            self._enqueue_stages(lambda event: event.record(self.stream))

    def get_detector_outputs(self, row: int) -> EngineOutputs:
        """Return the outputs of image `row`, which are valid until the next `start`."""
        on_host = {name: array[row] for name, array in self.downloads.items()}
        return self._wrap_outputs(self.outputs, row, on_host, self._mask_crops[row])

    def copy_detector_outputs(self) -> list[EngineOutputs]:
        """Return each image's outputs, in memory that later runs do not overwrite."""
        with self._gpu.select_stream():
            batch = {name: array.copy() for name, array in self.outputs.items()}
            self._gpu.stream.synchronize()
        results = []
        for row, crops in enumerate(self._mask_crops):
            on_host = {name: array[row].copy() for name, array in self.downloads.items()}
            compact = crops.select_objects(np.arange(crops.count))
            results.append(self._wrap_outputs(batch, row, on_host, compact))
        return results

    def get_stage_times(self) -> dict[str, float]:
        """Return each stage's milliseconds in the completed run. It requires `key.profile`."""
        get_elapsed, events = self._gpu.cupy.cuda.get_elapsed_time, self._events
        names = ["upload", *self._stages]
        return {name: get_elapsed(events[i], events[i + 1]) for i, name in enumerate(names)}

    def _wrap_outputs(
        self, batch: DeviceTensors, row: int, arrays: dict[str, np.ndarray], crops: LogitCrops
    ) -> EngineOutputs:
        on_host = {**arrays, "mask_crops": crops, "min_cropped_score": self._min_score}
        return cast(EngineOutputs, LazyOutputs(self._gpu, batch, row, on_host))

    def _add_backbone(self) -> None:
        engine, model, batch_size = self._engine, self._engine.model, self.key.batch_size
        height, width = (count * model.architecture.patch for count in self.key.grid_hw)
        self._frames = self._allocate("frames", (batch_size, height, width, 3), np.float32)
        self.outputs = {
            name: self._allocate(f"output {name}", shape, np.float32)
            for name, shape in model.output_shapes(batch_size, (height, width)).items()
        }
        # The mean colour normalises to 0, which is the value that the model pads with.
        padding = tuple(255.0 * mean for mean in model.architecture.mean)
        resize = self._gpu.kernels.resize_and_pad
        self._stages["preprocess"] = partial(resize, self.upload.sources, padding, self._frames)
        self._stages["backbone"] = engine.bind_buffers(self._frames, self.outputs, self.stream)

    def _add_cut(self, buffers: Buffers) -> None:
        kernels, key, keys = self._gpu.kernels, self.key, self.outputs["keys"]
        assert key.tau is not None
        units = key.prior_head.units if key.prior_head else None
        unit_count = 0 if units is None else len(units)
        cut = self.cut = FusedCut(kernels, key.batch_size, key.grid_hw, unit_count, self._allocate)
        if units is not None:
            device_units = buffers.upload_constant("units", units)
            self._stages["prior"] = partial(cut.apply_head, keys, device_units)
        self._stages["graph"] = partial(cut.build_graph, keys, key.tau)
        self._stages["eigenvector"] = partial(cut.solve_eigenvector, self.upload.start_vectors)
        self._stages["partition"] = cut.partition_graph
        self._add_download("cut", cut.output)
        downloaded = cut.split_output(self.downloads["cut"])
        self.downloaded_cut = downloaded._replace(records=downloaded.records.view(RECORD))

    def _add_candidates(self) -> None:
        scores, logits = self.outputs["scores"], self.outputs["masks"]
        batch_size, count, rows, columns = logits.shape
        values = self._allocate_pinned("logits", (batch_size, count * rows * columns), np.float32)
        layout = self._allocate_pinned("layout", (batch_size, count, 5), np.int32)
        self._mask_crops = [
            LogitCrops(values[i], layout[i], (rows, columns)) for i in range(batch_size)
        ]
        arguments = scores, logits, self.upload.min_score, MIN_WINDOW_LOGIT, values, layout
        self._stages["crop"] = partial(self._gpu.kernels.crop_logits, *arguments)
        for name in _CANDIDATE_OUTPUTS:
            self._add_download(name, self.outputs[name])

    def _add_crf(self, geometry: Geometry) -> None:
        assert self.cut
        kernels, source, mask = self._gpu.kernels, self.upload.guide_source, self.cut.parts.masks[0]
        crf = FusedCrf(kernels.program, build_crf_terms(geometry.source_hw), self._allocate)
        rgb = self._allocate("guide", (*geometry.source_hw, 3), np.uint8)
        tables = [np.array(geometry.get_pixel_cell_ranges(axis), np.int32) for axis in (0, 1)]
        row_ranges, column_ranges = map(kernels.xp.asarray, tables)

        def refine_mask() -> None:
            kernels.resize_into(source, rgb)
            crf.build_grid(rgb)
            crf.infer_mask(crf.upsample_patches(mask, row_ranges, column_ranges))

        self._stages["refine"] = refine_mask
        self._add_download("soft mask", crf.levels)

    def _add_download(self, name: str, array: DeviceArray) -> None:
        self.downloads[name] = self._allocate_pinned(name, array.shape, array.dtype)
        self._copies.append((self.downloads[name], array))

    def _enqueue_stages(self, record_event: Callable[[Event], None]) -> None:
        nvtx = self._gpu.cupy.cuda.nvtx
        for index, (name, enqueue) in enumerate(self._stages.items()):
            nvtx.RangePush(f"tokencut.{name}")
            try:
                enqueue()
            finally:
                nvtx.RangePop()
            if self._events:
                record_event(self._events[index + 2])

    def _capture_graph(self) -> None:
        stream = self.stream
        enqueue = partial(self._enqueue_stages, lambda e: driver.record_in_graph(e.ptr, stream.ptr))
        try:
            self._replay = self._engine.capture_graph(enqueue, stream)
        except (RuntimeError, TokenCutError) as error:
            log.warning("CUDA graph capture failed, so frames run uncaptured and slower: %s", error)


def _copy_to_host(gpu: Gpu, copies: list[tuple[np.ndarray, DeviceArray]], stream: Stream) -> None:
    for host, device in copies:
        gpu.copy_async(host.ctypes.data, device.data.ptr, host.nbytes, stream)
