"""The upload of a batch to the GPU, in one copy."""

from collections.abc import Sequence

import numpy as np

from tokencut_rt.kernels import Array
from tokencut_rt.kernels.cuda import SOURCE_FIELDS, describe_source
from tokencut_rt.runtime.cut.eigen import get_start_vector
from tokencut_rt.runtime.engines.device import Event, Gpu, Stream
from tokencut_rt.runtime.pipelines.gpu.buffers import Buffers
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.structures.frame import Frame

_SOURCE_BYTES = SOURCE_FIELDS * 8


class BatchUpload:
    """A staging buffer: frame descriptors, the minimum score, start vectors, then host frames' pixels.

    The copy is outside the CUDA graph, so one graph serves any `min_confidence`, and images of any
    size, on the host or on the GPU. With `guide_hw`, the single job's guide image is included, to be
    resized to that size.
    """

    def __init__(
        self,
        gpu: Gpu,
        buffers: Buffers,
        jobs: Sequence[ImageJob],
        max_batch_size: int,
        guide_hw: tuple[int, int] | None,
    ) -> None:
        self._gpu, self._guide_hw = gpu, guide_hw
        node_count, cell_size = jobs[0].geometry.node_count, jobs[0].geometry.cell_size
        guide_offset = len(jobs) * _SOURCE_BYTES
        score_offset = guide_offset + _SOURCE_BYTES
        vectors_offset = score_offset + _SOURCE_BYTES  # one float, padded to keep the alignment
        self._header_bytes = vectors_offset + len(jobs) * node_count * 4

        # Fit a full batch of this grid's largest images or, for larger frames, a power of two.
        capacity = max_batch_size * (3 * _SOURCE_BYTES + node_count * (4 + 3 * cell_size**2))
        if (required := self._count_bytes(jobs)) > capacity:
            capacity = 1 << required.bit_length()
        host = self._host = buffers.get_pinned_array("upload", (capacity,), np.uint8)
        device = buffers.get_device_array("upload", (capacity,), np.uint8)
        self._device_address, self._host_address = device.data.ptr, host.ctypes.data

        self._host_sources = host[:score_offset].view(np.int64).reshape(-1, SOURCE_FIELDS)
        self._host_score = host[score_offset:vectors_offset].view(np.float32)
        self._host_vectors = (
            host[vectors_offset : self._header_bytes].view(np.float32).reshape(len(jobs), -1)
        )
        self.sources = device[:guide_offset]
        self.guide_source = device[guide_offset:score_offset]
        self.min_score = device[score_offset:vectors_offset].view(np.float32)
        self.start_vectors = device[vectors_offset : self._header_bytes].view(np.float32)
        self._used_bytes = 0
        self._caller_event: Event | None = None

    def can_hold(self, jobs: Sequence[ImageJob]) -> bool:
        return self._count_bytes(jobs) <= len(self._host)

    def stage_jobs(self, jobs: Sequence[ImageJob], min_score: float) -> None:
        """Write `jobs`, and the score of the candidates to download, to the pinned buffer."""
        self._used_bytes, vectors = self._header_bytes, self._host_vectors
        self._host_score[0] = min_score
        for index, job in enumerate(jobs):
            vector = job.initial_vector
            vectors[index] = get_start_vector(vectors.shape[1]) if vector is None else vector
            source = self._stage_frame(job.frame)
            self._host_sources[index] = describe_source(*source, job.geometry.input_hw)
            if self._guide_hw and job.guide:
                source = source if job.guide is job.frame else self._stage_frame(job.guide)
                self._host_sources[-1] = describe_source(*source, self._guide_hw)

    def enqueue_copy(self, stream: Stream, caller_stream: "Stream | None") -> None:
        """Enqueue the upload on `stream`, whose later work also waits for `caller_stream`."""
        self._gpu.copy_async(self._device_address, self._host_address, self._used_bytes, stream)
        if caller_stream is not None:
            if self._caller_event is None:
                self._caller_event = self._gpu.cupy.cuda.Event(disable_timing=True)
            self._caller_event.record(caller_stream)
            stream.wait_event(self._caller_event)

    def _stage_frame(self, frame: Frame) -> tuple[int, Array, tuple[int, int, int]]:
        """Return the frame's device address, an array with its layout, and its channel order."""
        if frame.on_gpu:
            return frame.device_pixels.data.ptr, frame.pixels, frame.channels
        offset, self._used_bytes = self._used_bytes, self._used_bytes + frame.pixels.size
        staged = self._host[offset : self._used_bytes].reshape(frame.pixels.shape)
        staged[...] = frame.pixels
        return self._device_address + offset, staged, frame.channels

    def _count_bytes(self, jobs: Sequence[ImageJob]) -> int:
        byte_count = self._header_bytes
        for job in jobs:
            has_guide = self._guide_hw and job.guide is not job.frame
            for frame in (job.frame, job.guide) if has_guide else (job.frame,):
                byte_count += frame.pixels.size if frame and not frame.on_gpu else 0
        return byte_count
