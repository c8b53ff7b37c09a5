"""The time from real keys to the eigenvector, against SciPy's `eigsh` and `ncut-pytorch`."""

from functools import partial

import numpy as np
import torch
from ncut_pytorch import ncut_fn
from torch.nn.functional import normalize

from benchmarks.baselines import EPSILON, TAU, solve_with_eigsh
from benchmarks.common import load_sample_image, save_results
from benchmarks.timing import time_interleaved
from tokencut_rt import TokenCut
from tokencut_rt.runtime.cut.eigen import solve_eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph


def compute_affinity(
    rows: torch.Tensor, columns: torch.Tensor | None = None, **unused: object
) -> torch.Tensor:
    rows, columns = (normalize(x, dim=1) for x in (rows, rows if columns is None else columns))
    return torch.where(rows @ columns.T > TAU, 1.0, EPSILON)


def solve_with_ncut(keys: np.ndarray) -> np.ndarray:
    options = {"n_eig": 2, "affinity_fn": compute_affinity, "sigma": 1.0, "device": "cpu"}
    vectors = ncut_fn(torch.from_numpy(keys), **options)[0]
    return (vectors[:, 1] / vectors[:, 0]).numpy()  # the first is D^1/2 1


def compare_solvers(cut: TokenCut, size: int) -> dict[str, object]:
    """Compare the solvers' times and bipartitions on a square image of `size` pixels."""
    kernels = cut.pipeline.kernels
    keys = cut.engine.compute_keys(load_sample_image((size, size))[None])[0]
    solvers = {
        "ours": lambda: solve_eigenpair(PatchGraph.from_keys(kernels, keys, TAU)).vector,
        "eigsh": partial(solve_with_eigsh, keys),
        "ncut-pytorch": partial(solve_with_ncut, keys),
    }
    masks = {name: (vector := solve()) > vector.mean() for name, solve in solvers.items()}
    times = time_interleaved(solvers, rounds=2, runs=5 if size < 1000 else 1)
    results: dict[str, object] = {}
    for name in ("eigsh", "ncut-pytorch"):
        agreement = float((masks[name] == masks["ours"]).mean())
        results[name] = {
            "times ours": round(times[name] / times["ours"], 1),
            "patches on the same side": round(max(agreement, 1 - agreement), 4),
        }
    return results | {"ours, ms": times["ours"]}


if __name__ == "__main__":
    cut, sizes = TokenCut(device="cpu"), (480, 960, 1920)
    save_results("solvers", {f"{(n // 16) ** 2} nodes": compare_solvers(cut, n) for n in sizes})
