"""The patch affinity graph: W = (1 - eps) B + eps 11', where B is a bit matrix."""

from functools import cached_property

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import AFFINITY_EPSILON, Array, Eigenpair, Kernels, KeyRows


class PatchGraph:
    """A graph with one node per patch, on the device of `kernels`.

    Attributes:
        bits: B, packed as `tokencut_rt.kernels` describes.
        counts: The number of set bits in each row of B.
        eigenpair: The solution, if the GPU's fused kernels have already computed it.
    """

    def __init__(
        self, kernels: Kernels, bits: Array, counts: Array, eigenpair: Eigenpair | None = None
    ) -> None:
        self.kernels, self.xp = kernels, kernels.xp
        self.bits, self.counts, self.eigenpair = bits, counts, eigenpair
        self.node_count = len(counts)

    @classmethod
    def from_keys(cls, kernels: Kernels, keys: KeyRows, tau: float) -> "PatchGraph":
        """Connect the pairs of (nodes, channels) `keys` whose cosine similarity exceeds `tau`."""
        graph = cls(kernels, *kernels.pack_affinity(keys, tau))
        if not graph.counts.all():  # every finite, non-zero key is connected to itself
            raise TokenCutError("the backbone's keys are zero or not finite; use precision='fp32'")
        return graph

    @classmethod
    def from_bits(cls, kernels: Kernels, bits: Array) -> "PatchGraph":
        counts = kernels.multiply_bits(bits, kernels.xp.ones(bits.shape[1], np.float32))
        return cls(kernels, bits, counts.astype(np.int32))

    @cached_property
    def degrees(self) -> Array:
        """The diagonal of D."""
        offset = np.float32(AFFINITY_EPSILON * self.node_count)
        return self.counts.astype(np.float32) * (1 - AFFINITY_EPSILON) + offset

    @cached_property
    def inverse_sqrt_degrees(self) -> Array:
        return 1 / self.xp.sqrt(self.degrees)

    @cached_property
    def trivial_eigenvector(self) -> Array:
        """D^1/2 1, normalised: the eigenvector of D^-1/2 W D^-1/2 for the eigenvalue 1."""
        return self.xp.sqrt(self.degrees / self.degrees.sum())

    def multiply_normalised(self, vector: Array) -> Array:
        """Return D^-1/2 W D^-1/2 times `vector`."""
        operand = vector * self.inverse_sqrt_degrees
        product = self.kernels.multiply_bits(self.bits, operand) * np.float32(1 - AFFINITY_EPSILON)
        return self.inverse_sqrt_degrees * (product + operand.sum() * np.float32(AFFINITY_EPSILON))

    def isolate_nodes(self, mask: np.ndarray) -> "PatchGraph":
        """Return a graph with the bits of the nodes in `mask` cleared, as if their keys were zero."""
        return PatchGraph(self.kernels, *self.kernels.isolate_nodes(self.bits, ~mask))

    def unpack_word(self, word_index: int) -> Array:
        """Return the (at most 32) rows of B that are packed in `bits[word_index]`, as bool."""
        shifts = self.xp.arange(min(32, self.node_count - 32 * word_index), dtype=np.uint32)
        return (self.bits[word_index] >> shifts[:, None] & 1).astype(bool)
