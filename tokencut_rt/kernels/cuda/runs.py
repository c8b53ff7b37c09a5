"""Full-size masks on the current GPU, painted from the `runs` and `offsets` of `cpu/runs.py`.

Only the runs are uploaded, and nothing is downloaded.
"""

from functools import cache
from types import ModuleType

import numpy as np

from tokencut_rt.kernels import DeviceArray
from tokencut_rt.kernels.cuda.program import Program, count_blocks, join_sources

_RUNS_PER_BLOCK = 8


def get_runs_source() -> str:
    return join_sources(["runs.cu"], {})


def paint_masks(
    cupy: ModuleType, runs: np.ndarray, offsets: np.ndarray, size_hw: tuple[int, int]
) -> DeviceArray:
    """Return the masks as bool (n, *size_hw)."""
    masks = cupy.zeros((len(offsets) - 1, *size_hw), bool)
    _launch_on_runs(cupy, "paint_masks", runs, offsets, masks, *size_hw)
    return masks


def paint_values(
    cupy: ModuleType,
    runs: np.ndarray,
    offsets: np.ndarray,
    size_hw: tuple[int, int],
    values: np.ndarray,
) -> DeviceArray:
    """Return an image of `size_hw` with each mask's entry of `values`, the first on top, or else 0."""
    priorities = cupy.zeros(size_hw, np.int32)
    _launch_on_runs(cupy, "paint_priorities", runs, offsets, priorities, len(values), size_hw[1])
    by_priority = np.concatenate([np.zeros(1, values.dtype), values[::-1]])
    return cupy.asarray(by_priority).take(priorities)


def _launch_on_runs(
    cupy: ModuleType, name: str, runs: np.ndarray, offsets: np.ndarray, *arguments: object
) -> None:
    if not len(runs):
        return
    records = np.empty((len(runs), 4), np.int32)
    records[:, :3], records[:, 3] = runs, np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    program = _load_program(cupy, cupy.cuda.runtime.getDevice())
    grid = (count_blocks(len(runs), _RUNS_PER_BLOCK),)
    program.launch_kernel(
        name, grid, 32 * _RUNS_PER_BLOCK, cupy.asarray(records), len(runs), *arguments
    )


@cache
def _load_program(cupy: ModuleType, device_index: int) -> Program:
    """Compile the kernels once for each GPU. The arguments are only the cache's key."""
    return Program(get_runs_source())
