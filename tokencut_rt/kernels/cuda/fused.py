"""Keys to box for a batch of one grid, with no allocation or host-side branch, for graph capture."""

from typing import NamedTuple

import numpy as np

from tokencut_rt.kernels import Array, count_words
from tokencut_rt.kernels.cuda import CudaKernels
from tokencut_rt.kernels.cuda.lanczos import RECORD, LanczosSolver
from tokencut_rt.kernels.cuda.program import MAX_STEPS, Allocate, choose_block_size, count_blocks


class CutOutput(NamedTuple):
    records: Array  # the bytes of a `RECORD` for each image
    vectors: Array  # (batch, rows, columns)
    logits: Array  # (batch, units, rows, columns)
    masks: Array  # (batch, rows, columns)


class FusedCut:
    """The cut's GPU stages. `units` is the number of the prior's linear units, or 0 with no prior."""

    def __init__(
        self,
        kernels: CudaKernels,
        batch: int,
        grid_hw: tuple[int, int],
        units: int,
        allocate: Allocate,
    ) -> None:
        self._kernels, self._batch, self._grid_hw, self._units = kernels, batch, grid_hw, units
        self._nodes = nodes = grid_hw[0] * grid_hw[1]
        self.bits = allocate("bits", (batch, count_words(nodes), nodes), np.uint32)
        self.counts = allocate("counts", (batch, nodes), np.int32)
        self._inverse_norms = allocate("inverse norms", (batch, nodes), np.float32)
        self._foregrounds = allocate("foregrounds", (batch, nodes), bool)
        # Everything that the host reads is contiguous, so that one copy downloads it.
        image_bytes = RECORD.itemsize + nodes * (4 + 4 * units + 1)
        self.output = allocate("cut", (batch * image_bytes,), np.uint8)
        self.parts = parts = self.split_output(self.output)
        self._lanczos = LanczosSolver(
            kernels.program, self.bits, parts.vectors, parts.records, allocate
        )

    def split_output(self, output: Array) -> CutOutput:
        """Split `self.output`, or a host copy of it, into typed views."""
        batch, grid_hw = self._batch, self._grid_hw
        vectors_start = batch * RECORD.itemsize
        logits_start = vectors_start + 4 * batch * self._nodes
        masks_start = logits_start + 4 * batch * self._units * self._nodes
        floats = output[vectors_start:masks_start].view(np.float32).reshape(-1, *grid_hw)
        return CutOutput(
            output[:vectors_start],
            floats[:batch],
            floats[batch:].reshape(batch, self._units, *grid_hw),
            output[masks_start:].view(bool).reshape(batch, *grid_hw),
        )

    def apply_head(self, keys: Array, units: Array) -> None:
        """Compute the prior's logits. `units` is float32 (units, channels + 1): weights, then a bias."""
        arguments = keys, units, self.parts.logits, self._units, self._nodes, keys.shape[2]
        grid = count_blocks(self._nodes, 8), self._batch
        self._kernels.launch("head_logits", grid, 8 * 32, *arguments)

    def build_graph(self, keys: Array, tau: float) -> None:
        self._kernels.pack_affinity_into(keys, tau, self._inverse_norms, self.bits, self.counts)

    def solve_eigenvector(self, starts: Array) -> None:
        """Run Lanczos from the (batch, nodes) start vectors in `starts`."""
        self._lanczos.start_solve(self.counts, starts)
        if not self._lanczos.single_launch:
            self._lanczos.run_steps(range(1, MAX_STEPS + 1))

    def partition_graph(self) -> None:
        records, vectors, logits, masks = self.parts
        arguments = logits, self._units, vectors, self._foregrounds, masks, records, *self._grid_hw
        self._kernels.launch(
            "partition", (self._batch,), choose_block_size(self._nodes), *arguments
        )
