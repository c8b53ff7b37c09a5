"""The forward pass over one frame, as a task queue that threads consume in order."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tokencut_rt.kernels.cpu.counters import fetch_and_increment, wait_for_count
from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine, hash_sources
from tokencut_rt.kernels.cpu.vit.attention import compute_attention, pack_keys, pack_values
from tokencut_rt.kernels.cpu.vit.layers import add_residual, apply_gelu, apply_layer_norm
from tokencut_rt.kernels.cpu.vit.panels import (
    LANES,
    MICROKERNEL,
)
from tokencut_rt.kernels.cpu.vit.products import (
    QuantisedMatrix,
    QuantisedPanel,
    apply_linear,
    get_matrix,
    get_panel,
)

# Task types. ADVANCE runs all layers between two attentions on one stack, which stays in cache.
ADVANCE, PACK, ATTEND = range(3)
STACK_SIZE = 32 // LANES  # panels; each load of a weight from memory then serves 32 tokens
CACHE_KEY = MICROKERNEL.name, hash_sources("simd.py", "counters.py", "vit/*.py")


class Int8Weights(NamedTuple):
    embed: QuantisedMatrix
    qkv: QuantisedMatrix  # these four are stacks, with one matrix for each block
    proj: QuantisedMatrix
    fc1: QuantisedMatrix
    fc2: QuantisedMatrix
    key: QuantisedMatrix
    norms: np.ndarray  # (2 x blocks + 2, 2, width): two per block, then keys and features
    prefix: np.ndarray  # (tokens, width): the class token and any registers
    pixel_table: np.ndarray  # (3, 256): the normalised value of each byte, per colour channel
    patch_size: int
    epsilon: float
    feature_epsilon: float


class FrameBuffers(NamedTuple):
    rgb: np.ndarray
    position: np.ndarray  # (patches, width)
    taps: np.ndarray  # the block counts after which the tokens are output as features
    keys: np.ndarray  # out: (patches, width)
    features: np.ndarray  # out: (patches, taps x width)


class SharedState(NamedTuple):
    """The buffers that tasks exchange."""

    tasks: np.ndarray  # (tasks, 4): type, block, index, and the required `finished_count`
    started_count: np.ndarray
    finished_count: np.ndarray
    tokens: np.ndarray  # (panels, width, LANES)
    qkv: np.ndarray  # (panels, 3 x width, LANES); the attention output replaces the queries
    keys: QuantisedMatrix  # a stack, with one matrix for each head
    values: QuantisedMatrix


class ThreadScratch(NamedTuple):
    hidden: np.ndarray  # (STACK_SIZE, the largest channel count of any layer, LANES)
    normalised: np.ndarray  # (STACK_SIZE, width, LANES)
    quantised: QuantisedPanel  # a stack
    attention_weights: QuantisedPanel


def build_task_list(block_count: int, head_count: int, panel_count: int) -> np.ndarray:
    stack_count = -(-panel_count // STACK_SIZE)
    stages = [(ADVANCE, 0, stack_count)]
    for block in range(1, block_count + 1):
        stages += [(PACK, block, 2 * head_count), (ATTEND, block, head_count * panel_count)]
        stages.append((ADVANCE, block, stack_count))
    types, blocks, counts = np.array(stages).T
    types, blocks, starts = np.repeat([types, blocks, counts.cumsum() - counts], counts, axis=1)
    return np.column_stack([types, blocks, np.arange(len(starts)) - starts, starts])


# Without Numba's runtime, views have no reference counts for the threads to contend on.
@partial(compile_kernel, cache_key=CACHE_KEY, _nrt=False)
def run_tasks(
    weights: Int8Weights, frame: FrameBuffers, shared: SharedState, scratch: ThreadScratch
) -> None:
    """Run tasks until the queue is empty. Each thread calls this with a separate `scratch`."""
    panel_count, width, _ = shared.tokens.shape
    head_count = len(shared.keys.quads)
    head_dim, token_count = width // head_count, len(weights.prefix) + len(frame.keys)
    qkv, floats, quantised = shared.qkv, scratch.hidden[0], get_panel(scratch.quantised, 0)
    task_index = fetch_and_increment(shared.started_count)
    while task_index < len(shared.tasks):
        task = shared.tasks[task_index]
        task_type, block, index = task[0], task[1], task[2]
        wait_for_count(shared.finished_count, task[3])
        if task_type == ADVANCE:
            _advance_stack(weights, frame, shared, scratch, block, index * STACK_SIZE)
        elif task_type == ATTEND:
            head, panel = divmod(index, panel_count)
            queries = qkv[panel, head * head_dim : (head + 1) * head_dim]
            keys, values = get_matrix(shared.keys, head), get_matrix(shared.values, head)
            compute_attention(queries, keys, values, floats, quantised, scratch.attention_weights)
        elif index < head_count:
            keys = get_matrix(shared.keys, index)
            pack_keys(qkv, width + index * head_dim, token_count, keys, floats, quantised.quads)
        else:
            values = get_matrix(shared.values, index - head_count)
            pack_values(qkv, width + index * head_dim, values, quantised.quads)
        fetch_and_increment(shared.finished_count)
        task_index = fetch_and_increment(shared.started_count)


@compile_subroutine
def _advance_stack(
    weights: Int8Weights,
    frame: FrameBuffers,
    shared: SharedState,
    scratch: ThreadScratch,
    next_block: int,
    first_panel: int,
) -> None:
    """Finish the block before `next_block`, then compute the next QKV or the output keys."""
    tokens = shared.tokens[first_panel : first_panel + STACK_SIZE]
    qkv = shared.qkv[first_panel : first_panel + STACK_SIZE]
    hidden, normalised = scratch.hidden[: len(tokens)], scratch.normalised[: len(tokens)]
    first_patch, quantised = first_panel * LANES - len(weights.prefix), scratch.quantised
    if next_block:
        block = next_block - 1
        apply_linear(get_matrix(weights.proj, block), qkv, normalised, quantised)
        add_residual(tokens, normalised)
        apply_layer_norm(tokens, weights.norms[2 * block + 1], weights.epsilon, normalised)
        apply_linear(get_matrix(weights.fc1, block), normalised, hidden, quantised)
        apply_gelu(hidden, 4 * weights.fc2.quads.shape[2])
        apply_linear(get_matrix(weights.fc2, block), hidden, normalised, quantised)
        add_residual(tokens, normalised)
    else:
        _gather_pixels(weights, frame, first_patch, hidden)
        apply_linear(weights.embed, hidden, tokens, quantised)
        _add_positions(weights.prefix, frame.position, first_patch, tokens)

    for tap in range(len(frame.taps)):
        if frame.taps[tap] == next_block:
            apply_layer_norm(tokens, weights.norms[-1], weights.feature_epsilon, normalised)
            _write_rows(normalised, first_patch, frame.features, tap * tokens.shape[1])
    apply_layer_norm(tokens, weights.norms[2 * next_block], weights.epsilon, normalised)
    if next_block < len(weights.qkv.quads):
        apply_linear(get_matrix(weights.qkv, next_block), normalised, qkv, quantised)
    else:
        apply_linear(weights.key, normalised, normalised, quantised)
        _write_rows(normalised, first_patch, frame.keys, np.intp(0))


@compile_subroutine
def _gather_pixels(
    weights: Int8Weights, frame: FrameBuffers, first_patch: int, out: np.ndarray
) -> None:
    """Normalise each patch into a lane of `out`. Pixels outside the frame are 0, as in the paper."""
    size, (height, width, _) = weights.patch_size, frame.rgb.shape
    out[:] = 0
    for patch in range(max(first_patch, 0), min(first_patch + len(out) * LANES, len(frame.keys))):
        row, column = divmod(patch, -(-width // size))
        panel, lane = divmod(np.uint64(patch - first_patch), np.uint64(LANES))
        for y in range(min(size, height - row * size)):
            line, pixels = frame.rgb[row * size + y, column * size :], out[panel, 3 * size * y :]
            for x in range(min(size, len(line))):
                for colour in range(3):
                    pixels[3 * x + colour, lane] = weights.pixel_table[colour, line[x, colour]]


@compile_subroutine
def _add_positions(
    prefix: np.ndarray, position: np.ndarray, first_patch: int, tokens: np.ndarray
) -> None:
    """Add the position embedding to `tokens`. Negative patch indices are the `prefix` tokens."""
    for patch in range(first_patch, min(first_patch + len(tokens) * LANES, len(position))):
        panel, lane = divmod(np.uint64(patch - first_patch), np.uint64(LANES))
        for channel in range(tokens.shape[1]):
            if patch < 0:
                tokens[panel, channel, lane] = prefix[patch, channel]
            else:
                tokens[panel, channel, lane] += position[patch, channel]


@compile_subroutine
def _write_rows(panels: np.ndarray, first_patch: int, out: np.ndarray, first_column: int) -> None:
    """Transpose the patches of `panels` into rows of `out`, starting at `first_column`."""
    for patch in range(max(first_patch, 0), min(first_patch + len(panels) * LANES, len(out))):
        panel, lane = divmod(np.uint64(patch - first_patch), np.uint64(LANES))
        row = out[patch, first_column:]
        for channel in range(panels.shape[1]):
            row[channel] = panels[panel, channel, lane]
