"""A pool of CUDA streams with their buffers, each used by one batch at a time."""

from tokencut_rt.runtime.engines.base import MAX_FIXED_BUILDS, GpuEngine
from tokencut_rt.runtime.engines.device import Gpu
from tokencut_rt.runtime.pipelines.gpu.buffers import Buffers
from tokencut_rt.runtime.pipelines.gpu.execution_plan import GpuExecutionPlan, PlanKey
from tokencut_rt.runtime.pipelines.job import ImageJob

SHARED_SLOT_COUNT = 2  # one batch uploads while the other computes

Reservation = tuple[int, tuple[int, int]]  # a batch size and a patch grid


class StreamSlot:
    """A stream, its buffers, and its most recent plan with that plan's CUDA graph.

    It caches one plan only: a graph is invalid once its TensorRT context gets another shape.
    """

    def __init__(self, gpu: Gpu, sizes: dict[str, int], reservation: Reservation | None) -> None:
        self._gpu, self._sizes, self.reservation = gpu, sizes, reservation
        self.stream = gpu.create_stream()
        self._buffers = Buffers(gpu, sizes)
        self.plan: GpuExecutionPlan | None = None
        self.busy = False

    def find_plan(self, key: PlanKey, jobs: list[ImageJob]) -> GpuExecutionPlan | None:
        """Return the cached plan if it can run `jobs`."""
        plan = self.plan
        return plan if plan and plan.key == key and plan.upload.can_hold(jobs) else None

    def create_plan(
        self, engine: GpuEngine, key: PlanKey, jobs: list[ImageJob]
    ) -> GpuExecutionPlan:
        """Replace the cached plan. Call it inside `gpu.select_stream(self.stream)`."""
        self.discard_plan()
        max_size = key.batch_size
        if max_size > 1 and not self.reservation:
            max_size = max(max_size, engine.get_max_batch_size(jobs[0].geometry.input_hw))
        self.plan = GpuExecutionPlan(engine, self.stream, self._buffers, key, max_size, jobs)
        return self.plan

    def discard_plan(self) -> None:
        self.stream.synchronize()
        self.plan = None

    def release_memory(self) -> None:
        self.discard_plan()
        self._sizes.clear()
        self._buffers = Buffers(self._gpu, self._sizes)


class SlotPool:
    """Two shared slots, and a reserved one for each warmed-up shape. It grows if all are busy.

    The caller must hold a lock and have selected the device.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._shared_sizes: dict[str, int] = {}
        self._slots: list[StreamSlot] = []  # least recently acquired first

    def reserve_slot(self, reservation: Reservation) -> None:
        reserved = [slot for slot in self._slots if slot.reservation]
        if any(slot.reservation == reservation for slot in reserved):
            return
        if len(reserved) >= MAX_FIXED_BUILDS:
            self._slots.remove(reserved[0])
        self._slots.append(StreamSlot(self._gpu, {}, reservation))

    def acquire_slot(self, key: PlanKey) -> StreamSlot:
        """Mark a slot as busy and return it. The caller releases it by clearing `busy`."""
        if slot := self._find_idle_slot(key):
            self._slots.remove(slot)
        else:
            slot = StreamSlot(self._gpu, self._shared_sizes, None)
        self._slots.append(slot)
        slot.busy = True
        return slot

    def release_memory(self) -> None:
        """Free the idle slots' buffers. Streams are kept: PyTorch caches a workspace for each."""
        for slot in self._slots:
            if not slot.busy:
                slot.release_memory()

    def _find_idle_slot(self, key: PlanKey) -> StreamSlot | None:
        for slot in self._slots:
            if slot.reservation == (key.batch_size, key.grid_hw) and not slot.busy:
                return slot
        shared = [slot for slot in self._slots if not slot.reservation]
        idle = [slot for slot in shared if not slot.busy]
        for slot in idle:
            if slot.plan is None or slot.plan.key == key:
                return slot
        return idle[0] if idle and len(shared) >= SHARED_SLOT_COUNT else None
