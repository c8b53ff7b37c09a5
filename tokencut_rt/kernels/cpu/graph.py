"""Degrees and matrix-vector products of the bit-packed graph."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel
from tokencut_rt.kernels.cpu.simd import LANES, add_masked, count_set_bits, splat, store_vector


@compile_kernel
def count_edges(bits: np.ndarray) -> np.ndarray:
    """Return each node's int32 count of set bits."""
    counts = np.zeros(bits.shape[1], np.int32)
    for word in range(len(bits)):
        for node in range(len(counts)):
            counts[node] += count_set_bits(bits[word, node])
    return counts


@compile_kernel
def multiply_bits(
    bits: np.ndarray, vector: np.ndarray, out: np.ndarray, shard: int, shard_count: int
) -> None:
    """Write one shard of the product of `bits` and `vector` to `out`.

    The matrix is symmetric, so `bits[w, j]` is also the mask of the 32 outputs that receive `vector[j]`.
    """
    word_count, node_count = bits.shape
    even_count = node_count - node_count % 2
    for word in range(shard * word_count // shard_count, (shard + 1) * word_count // shard_count):
        row = bits[word]
        even = odd = splat(np.float32(0))
        for node in range(0, even_count, 2):
            even = add_masked(even, splat(vector[node]), row[node])
            odd = add_masked(odd, splat(vector[node + 1]), row[node + 1])
        if even_count < node_count:
            even = add_masked(even, splat(vector[even_count]), row[even_count])
        store_vector(out, word * LANES, add_masked(even, odd, 0xFFFFFFFF))
