"""Search for the fastest tiling of each layer, by timing candidates on the current GPU."""

from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import numpy as np

from tokencut_rt.host import get_cpu_count
from tokencut_rt.kernels.cuda.graphs import capture_graph, time_on_stream
from tokencut_rt.kernels.cuda.vit.network import CudaVit, Workspace
from tokencut_rt.kernels.cuda.vit.tilings import (
    LATENCY_CANDIDATES,
    LAYER_NAMES,
    PORTABLE_TILINGS,
    THROUGHPUT_CANDIDATES,
    Tiling,
)

_MAX_COMPILE_THREADS = 16

LayerTimings = dict[str, dict[Tiling, float]]
"""For each of `LAYER_NAMES`, the microseconds of one launch with each tiling that was timed."""


def search_tilings(
    vit: CudaVit, batch: int, token_count: int, budget_seconds: float
) -> LayerTimings:
    """Time the candidates that `vit` supports on a batch of this shape, within `budget_seconds`.

    Compilation takes most of the time, so each round compiles one candidate on each CPU. The
    portable tilings are always timed, and no round starts that would probably pass the budget.
    """
    deadline = monotonic() + budget_seconds
    candidates = [*THROUGHPUT_CANDIDATES, *LATENCY_CANDIDATES]
    if batch * token_count < vit.saturating_row_count:
        candidates = [*LATENCY_CANDIDATES, *THROUGHPUT_CANDIDATES]
    portable = list(dict.fromkeys(PORTABLE_TILINGS.values()))
    remaining = portable + [
        t for t in candidates if any(vit.supports_tiling(n, t) for n in LAYER_NAMES)
    ]
    round_size = max(len(portable), min(get_cpu_count(), _MAX_COMPILE_THREADS))
    workspace = vit.allocate_workspace(batch, token_count)
    timings: LayerTimings = {name: {} for name in LAYER_NAMES}
    select_device = vit.xp.cuda.runtime.setDevice
    with ThreadPoolExecutor(round_size, "tokencut-compile", select_device, (vit.device,)) as pool:
        while remaining:
            start = monotonic()
            tilings, remaining = remaining[:round_size], remaining[round_size:]
            list(pool.map(vit.compile_tiling, tilings))
            for name in LAYER_NAMES:
                _fill_workspace(vit, workspace)
                for tiling in tilings:
                    if vit.supports_tiling(name, tiling):
                        timings[name][tiling] = _time_layer(vit, name, tiling, workspace)
            if 2 * monotonic() - start > deadline:
                break
    return timings


def _fill_workspace(vit: CudaVit, workspace: Workspace) -> None:
    """Write random activations, since tensor cores draw less power, and run faster, on zeros."""
    random = np.random.default_rng(0)
    halves = (
        array.view(np.float16)
        for array in (workspace.half_tokens, workspace.attended, workspace.hidden)
    )
    for values in (workspace.tokens, *halves):
        values[:] = vit.xp.asarray(random.standard_normal(values.shape[1]), values.dtype)
    moments = workspace.moments.view(np.float32)
    moments[:, ::2], moments[:, 1::2] = 0, 32  # a mean of 0 and a variance of 1


def _time_layer(vit: CudaVit, name: str, tiling: Tiling, workspace: Workspace) -> float:
    """Return the microseconds of one launch, from a CUDA graph with that layer of every block."""
    stream = vit.xp.cuda.get_current_stream()
    launches = [vit.prepare_layer(name, tiling, workspace, block) for block in vit.blocks]
    graph = capture_graph(vit.chain_launches(launches, workspace, stream), stream)
    return 1e3 * time_on_stream(vit.xp, graph) / len(launches)
