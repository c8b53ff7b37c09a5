"""The launch sequence of one ViT, from frames to keys."""

from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from tokencut_rt.kernels import Array, DeviceArray
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.kernels.cuda.graphs import Enqueue, Stream
from tokencut_rt.kernels.cuda.program import Launch, Program, count_blocks
from tokencut_rt.kernels.cuda.vit import weights
from tokencut_rt.kernels.cuda.vit.tilings import (
    LAYER_NAMES,
    PORTABLE_TILINGS,
    LinearTiling,
    Tiling,
    Tilings,
    get_vit_source,
)
from tokencut_rt.kernels.cuda.vit.weights import HEAD_DIM, Linear

WIDTH_MULTIPLE = 128  # of every layer's output width, so that `PORTABLE_TILINGS` divide it
_TOKEN_THREADS = 128
_SATURATING_ROWS_PER_MULTIPROCESSOR = 24  # with fewer tokens, launch latency limits the speed

BlockWeights = dict[str, Linear]
"""A transformer block's linear layers, by their names in `LAYER_NAMES`."""


class Workspace(NamedTuple):
    """The activations of a batch. Each array has a row for each token of each image."""

    batch: int
    tokens: Array
    half_tokens: Array
    moments: Array
    attended: Array
    hidden: Array  # in turn: the patches' pixels, attention's inputs, and the MLP's hidden layer


class FeatureTaps(NamedTuple):
    """The patch tokens after these numbers of blocks are normalised into `features`."""

    after_blocks: tuple[int, ...]
    epsilon: float
    features: DeviceArray


class CudaVit:
    """A ViT whose weights and kernels are on the GPU that is current at construction.

    `normalisation` holds the means of red, green and blue, then the factor for each.
    """

    def __init__(
        self,
        tensors: dict[str, np.ndarray],
        block_count: int,
        patch: int,
        normalisation: np.ndarray,
        epsilon: float,
    ) -> None:
        self._patch, self._epsilon = patch, epsilon
        self._token_program = Program(get_vit_source("tokens.cu"))
        self.xp = xp = self._token_program.xp
        self.compile_tiling = cache(_compile_tiling)
        sources = [self._token_program.code, *(t.get_source() for t in PORTABLE_TILINGS.values())]
        self.version = xxhash.xxh64_hexdigest("".join(sources).encode())
        runtime = xp.cuda.runtime
        self.device = runtime.getDevice()
        multiprocessor_count, self._max_shared_bytes = (
            runtime.deviceGetAttribute(attribute, self.device)
            for attribute in (
                runtime.cudaDevAttrMultiProcessorCount,
                runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin,
            )
        )
        self.saturating_row_count = multiprocessor_count * _SATURATING_ROWS_PER_MULTIPROCESSOR
        self._supports_dependent_launch = driver.get_compute_capability(self.device) >= 90

        def upload_layer(layer: Linear) -> Linear:
            return Linear(*map(xp.asarray, weights.pack_linear(layer)))

        self._embedding = upload_layer(weights.get_linear(tensors, "embed"))
        self.blocks = [
            {name: upload_layer(layer) for name, layer in _fold_block(tensors, index).items()}
            for index in range(block_count)
        ]
        self._key = upload_layer(weights.fold_layer_norm(tensors, "key_norm", "key"))
        self._prefix = xp.asarray(tensors["prefix"] - tensors["embed.bias"], np.float32)
        self._normalisation = xp.asarray(normalisation, np.float32)
        self._width, self.prefix_count = len(self._key.bias), len(self._prefix)
        layers = [self._embedding, *(layer for block in self.blocks for layer in block.values())]
        self._max_width = max(max(layer.weight.shape) for layer in layers)

    def supports_tiling(self, layer_name: str, tiling: Tiling) -> bool:
        """Return whether `tiling` fits this GPU's shared memory and divides that layer's width."""
        if tiling.shared_bytes > self._max_shared_bytes:
            return False
        if not isinstance(tiling, LinearTiling):
            return layer_name == "attention"
        return layer_name != "attention" and all(
            len(block[layer_name].bias) % tiling.columns == 0 for block in self.blocks
        )

    def bind_buffers(
        self,
        frames: DeviceArray,
        position: DeviceArray,
        keys: DeviceArray,
        taps: FeatureTaps | None,
        tilings: Tilings,
        stream: Stream,
    ) -> Enqueue:
        """Return a function that enqueues the network on `stream`, which must then be current.

        `frames` is float32 (batch, H, W, 3) in whole patches, and `keys` (batch, patches, width).
        """
        batch, patch_count, _ = keys.shape
        token_count = self.prefix_count + patch_count
        workspace = self.allocate_workspace(batch, token_count)
        # The embedding and the key layer have the projection's output width.
        tiling = tilings["projection"]
        launches = [self._prepare_residual(tiling, workspace, workspace.hidden, self._embedding)]
        for block_count, block in enumerate(self.blocks, 1):
            launches += [self.prepare_layer(n, tilings[n], workspace, block) for n in LAYER_NAMES]
            if taps and block_count in taps.after_blocks:
                launches.append(self._prepare_tap(workspace, taps, block_count))
        outputs = keys, token_count, self.prefix_count
        launches.append(
            self._prepare_norm("norm_linear_keys", tiling, workspace, self._key, *outputs)
        )
        extract_patches = self._prepare_patches(frames, position, workspace)
        enqueue_layers = self.chain_launches(launches, workspace, stream)

        def enqueue_network() -> None:
            extract_patches()
            enqueue_layers()

        return enqueue_network

    def chain_launches(
        self, launches: list[Launch], workspace: Workspace, stream: Stream
    ) -> Enqueue:
        """Return a function that enqueues `launches`, overlapped where their gaps would matter."""
        calls: list[Enqueue] = [*launches]
        if self._supports_dependent_launch and len(workspace.tokens) < self.saturating_row_count:
            calls = [driver.prepare_dependent_launch(launch, stream.ptr) for launch in launches]

        def enqueue_launches() -> None:
            for call in calls:
                call()

        return enqueue_launches

    def allocate_workspace(self, batch: int, token_count: int) -> Workspace:
        """Allocate one block of the pool, rounded up to a power of two of rows for later reuse."""
        width, row_count = self._width, batch * token_count
        row_bytes = 4 * width, 2 * width, width // 4, 2 * width, 2 * self._max_width
        memory = self.xp.empty(sum(row_bytes) << (row_count - 1).bit_length(), np.uint8)
        arrays, start = [], 0
        for size in row_bytes:
            arrays.append(memory[start : start + row_count * size].reshape(row_count, size))
            start += row_count * size
        return Workspace(batch, arrays[0].view(np.float32), *arrays[1:])

    def prepare_layer(
        self, name: str, tiling: Tiling, workspace: Workspace, block: BlockWeights
    ) -> Launch:
        """Return the launch of the layer `name` of a transformer `block`."""
        if name == "attention":
            token_count = len(workspace.tokens) // workspace.batch
            grid = count_blocks(token_count, tiling.rows), self._width // HEAD_DIM, workspace.batch
            arguments = workspace.hidden, workspace.attended, token_count
            return self._prepare_tiled("attention", tiling, grid, *arguments)
        if name in ("qkv", "expansion"):
            outputs = workspace.hidden, name == "expansion"
            return self._prepare_norm("norm_linear", tiling, workspace, block[name], *outputs)
        inputs = workspace.attended if name == "projection" else workspace.hidden
        return self._prepare_residual(tiling, workspace, inputs, block[name])

    def _prepare_patches(self, frames: Array, position: Array, workspace: Workspace) -> Launch:
        batch, height, width, _ = frames.shape
        pixels = frames, height // self._patch, width // self._patch, self._patch
        embeddings = self._normalisation, self._prefix, position, self._width
        outputs = workspace.hidden, self._embedding.weight.shape[1], workspace.tokens
        grid = len(workspace.tokens) // batch, batch
        return self._token_program.prepare_launch(
            "extract_patches", grid, _TOKEN_THREADS, *pixels, *embeddings, *outputs
        )

    def _prepare_tap(self, workspace: Workspace, taps: FeatureTaps, block_count: int) -> Launch:
        batch, patch_count, _ = taps.features.shape
        inputs = workspace.tokens, self.prefix_count, self._width, taps.epsilon
        outputs = taps.features, taps.after_blocks.index(block_count), len(taps.after_blocks)
        return self._token_program.prepare_launch(
            "tap_features", (patch_count, batch), _TOKEN_THREADS, *inputs, *outputs
        )

    def _prepare_norm(
        self, kernel: str, tiling: Tiling, workspace: Workspace, layer: Linear, *outputs: object
    ) -> Launch:
        sizes = len(workspace.tokens), self._width, self._epsilon
        arguments = workspace.half_tokens, workspace.moments, *layer, *sizes, *outputs
        return self._prepare_tiled(kernel, tiling, _get_grid(tiling, workspace, layer), *arguments)

    def _prepare_residual(
        self, tiling: Tiling, workspace: Workspace, inputs: Array, layer: Linear
    ) -> Launch:
        sizes = len(workspace.tokens), layer.weight.shape[1]
        outputs = workspace.tokens, workspace.half_tokens, workspace.moments
        grid = _get_grid(tiling, workspace, layer)
        return self._prepare_tiled("linear_add", tiling, grid, inputs, *layer, *sizes, *outputs)

    def _prepare_tiled(
        self, kernel: str, tiling: Tiling, grid: tuple[int, ...], *arguments: object
    ) -> Launch:
        program = self.compile_tiling(tiling)
        program.reserve_shared_memory(kernel)
        return program.prepare_launch(
            kernel, grid, tiling.threads, *arguments, shared_bytes=tiling.shared_bytes
        )


def _compile_tiling(tiling: Tiling) -> Program:
    return Program(tiling.get_source())


def _fold_block(tensors: dict[str, np.ndarray], index: int) -> BlockWeights:
    block = f"blocks.{index}"
    qkv = weights.fold_layer_norm(tensors, f"{block}.norm1", f"{block}.attn.qkv")
    return {
        "qkv": weights.interleave_values(qkv),
        "projection": weights.get_linear(tensors, f"{block}.attn.proj"),
        "expansion": weights.fold_layer_norm(tensors, f"{block}.norm2", f"{block}.mlp.fc1"),
        "contraction": weights.get_linear(tensors, f"{block}.mlp.fc2"),
    }


def _get_grid(tiling: Tiling, workspace: Workspace, layer: Linear) -> tuple[int, int]:
    assert isinstance(tiling, LinearTiling)
    return len(layer.bias) // tiling.columns, count_blocks(len(workspace.tokens), tiling.rows)
