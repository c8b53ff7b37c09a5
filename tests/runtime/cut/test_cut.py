"""The solvers and splits against dense linear algebra."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import (
    load_photo,
    make_clustered_keys,
    unpack_bit_matrix,
)
from tokencut_rt import TokenCutError
from tokencut_rt.kernels.cpu import CpuKernels
from tokencut_rt.runtime.cut import eigen
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.cut.split import threshold_eigenvector

SOLVERS = ["lanczos", "lobpcg"]


def build_graph(keys, tau=0.2):
    return PatchGraph.from_keys(CpuKernels(), keys, tau)


def to_dense_weights(graph):
    return np.where(unpack_bit_matrix(graph.bits), 1.0, 1e-5)


@pytest.fixture
def real_graph(paper_cut):
    return build_graph(paper_cut.engine.compute_keys(load_photo()[None])[0])


@pytest.mark.parametrize("solver", SOLVERS)
@given(
    st.integers(2, 150), st.integers(1, 4), st.sampled_from([0.1, 0.7, 1.5]), st.integers(0, 999)
)
def test_solvers_match_dense_second_eigenpair(solver, node_count, cluster_count, noise, seed):
    graph = build_graph(make_clustered_keys(node_count, seed, cluster_count, noise))
    weights = to_dense_weights(graph)
    degrees = np.diag(weights.sum(1))
    pair = eigen.solve_eigenpair(graph, solver)
    assert 1 - pair.value == pytest.approx(
        scipy.linalg.eigvalsh(degrees - weights, degrees)[1], abs=5e-5
    )
    residual = weights @ pair.vector - pair.value * degrees @ pair.vector
    assert np.linalg.norm(residual * graph.inverse_sqrt_degrees) < 1e-5


@pytest.mark.parametrize("solver", SOLVERS)
def test_solver_raises_when_not_converged(real_graph, solver, monkeypatch):
    monkeypatch.setattr(eigen, f"MAX_{solver.upper()}_STEPS", 3)
    with pytest.raises(TokenCutError, match="did not converge in 3 steps"):
        eigen.solve_eigenpair(real_graph, solver)


def test_solver_converges_with_small_spectral_gap():
    angles = np.linspace(0, 3, 300)
    pair = eigen.solve_eigenpair(build_graph(np.stack([np.cos(angles), np.sin(angles)], 1), 0.9995))
    assert pair.step_count > 64
    assert abs(np.corrcoef(pair.vector, np.cos(angles * np.pi / 3))[0, 1]) > 0.9999


@pytest.mark.parametrize("split", ["kmeans", "energy"])
def test_split_finds_minimum_cost_threshold(real_graph, split):
    vector, weights = eigen.solve_eigenpair(real_graph).vector, to_dense_weights(real_graph)

    def compute_cost(upper):
        if split == "kmeans":
            return sum(
                values.astype(float).var() * len(values)
                for values in (vector[upper], vector[~upper])
            )
        return weights[upper][:, ~upper].sum() * (
            1 / weights[upper].sum() + 1 / weights[~upper].sum()
        )

    min_cost = min(compute_cost(vector > threshold) for threshold in np.unique(vector)[:-1])
    assert compute_cost(threshold_eigenvector(real_graph, vector, split)) == pytest.approx(
        min_cost, rel=1e-6
    )


def test_em_split_matches_scikit_learn(real_graph):
    mixture = pytest.importorskip("sklearn.mixture").GaussianMixture(2, random_state=0)
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(0, 0.5, 600), rng.normal(4, 1.2, 200)]).astype(np.float32)
    expected = mixture.fit_predict(values[:, None]) == mixture.means_.argmax()
    upper = threshold_eigenvector(real_graph, values * np.float32(1e-3), "em")
    assert (upper == expected).mean() > 0.995
