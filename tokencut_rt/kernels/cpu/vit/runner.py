"""The buffers and threads of the forward pass."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import run_shards
from tokencut_rt.kernels.cpu.simd import allocate_aligned
from tokencut_rt.kernels.cpu.vit.network import (
    STACK_SIZE,
    FrameBuffers,
    Int8Weights,
    SharedState,
    ThreadScratch,
    build_task_list,
    run_tasks,
)
from tokencut_rt.kernels.cpu.vit.panels import (
    LANES,
)
from tokencut_rt.kernels.cpu.vit.products import (
    GROUP_SIZE,
    QuantisedPanel,
    allocate_matrices,
    allocate_quantised_panels,
)


class VitExecutor:
    """Runs frames whose tokens fill `panel_count` panels. Calls must not overlap."""

    def __init__(self, weights: Int8Weights, heads: int, panel_count: int, threads: int) -> None:
        self.panel_count, self._weights = panel_count, weights
        width, token_count = weights.prefix.shape[1], panel_count * LANES
        self._shared = SharedState(
            build_task_list(len(weights.fc2.quads), heads, panel_count),
            allocate_aligned((1,), np.int64),
            allocate_aligned((1,), np.int64),
            allocate_aligned((panel_count, width, LANES), np.float32),
            allocate_aligned((panel_count, 3 * width, LANES), np.float32),
            allocate_matrices(heads, token_count, width // heads),
            allocate_matrices(heads, width // heads, token_count),
        )
        max_quads = max(weights.fc2.quads.shape[2], weights.embed.quads.shape[1])
        max_channels = max(4 * max_quads, width, 2 * GROUP_SIZE)
        self._scratches = [
            ThreadScratch(
                allocate_aligned((STACK_SIZE, max_channels, LANES), np.float32),
                allocate_aligned((STACK_SIZE, width, LANES), np.float32),
                allocate_quantised_panels(STACK_SIZE, max_channels),
                QuantisedPanel(*(stack[0] for stack in allocate_quantised_panels(1, token_count))),
            )
            for _ in range(min(threads, panel_count))
        ]

    def __call__(self, frame: FrameBuffers) -> None:
        self._shared.started_count[0] = self._shared.finished_count[0] = 0
        run_shards(self._run_shard, len(self._scratches), frame)

    def _run_shard(self, frame: FrameBuffers, shard_index: int, shard_count: int) -> None:
        run_tasks(self._weights, frame, self._shared, self._scratches[shard_index])
