"""The launches of lanczos.cu, for a batch of graphs of one size."""

import numpy as np

from tokencut_rt.kernels import Array
from tokencut_rt.kernels.cuda.program import (
    MAX_STEPS,
    PRODUCT_THREADS,
    Allocate,
    Program,
    choose_block_size,
    count_blocks,
)

RECORD = np.dtype([("status", "i4"), ("steps", "i4"), ("eigenvalue", "f4"), ("box", "i4", 4)])
SINGLE_LAUNCH_NODES = 2048  # past this, one block is slower than a launch for each product
_SHARED_VECTORS = 32  # a usual solve needs fewer, and the rest of that memory is the L1 cache


class LanczosSolver:
    """Writes each graph's eigenvector to `vectors`, and its `RECORD` to `records`."""

    def __init__(
        self, program: Program, bits: Array, vectors: Array, records: Array, allocate: Allocate
    ) -> None:
        self._program, self._bits, self._records = program, bits, records
        self._batch, _, self._nodes = bits.shape
        floats = (MAX_STEPS + 5) * self._nodes + 2 * MAX_STEPS + 1  # as `Krylov` lays them out
        self._workspace = allocate("lanczos", (self._batch, floats), np.float32)
        self._state = self._workspace, vectors, records, self._nodes
        self.single_launch = self._nodes <= SINGLE_LAUNCH_NODES

    def start_solve(self, counts: Array, starts: Array, allow_isolated: bool = False) -> None:
        """Run the whole solve if `single_launch`; otherwise initialise it for `run_steps`."""
        steps, shared_vectors, vector_bytes = 0, 0, 4 * self._nodes
        if self.single_launch:
            available_bytes = self._program.reserve_shared_memory("lanczos_solve")
            steps, shared_vectors = MAX_STEPS, min(_SHARED_VECTORS, available_bytes // vector_bytes)
        self._program.launch_kernel(
            "lanczos_solve",
            (self._batch,),
            choose_block_size(self._nodes),
            *(self._bits, counts, starts, *self._state, steps, shared_vectors, allow_isolated),
            shared_bytes=shared_vectors * vector_bytes,
        )

    def run_steps(self, steps: range) -> None:
        """Enqueue two launches for each of `steps` (from 1). Blocks of converged graphs exit at once."""
        launch, nodes = self._program.launch_kernel, self._nodes
        rows = count_blocks(nodes, PRODUCT_THREADS), self._batch
        operands = self._bits, self._workspace, self._records, nodes
        for step in steps:
            launch("lanczos_product", rows, PRODUCT_THREADS, *operands)
            launch("lanczos_step", (self._batch,), choose_block_size(nodes), *self._state, step)
