"""Each subgraph of the single-file model, compared with the runtime's array code."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.export.helpers import compile_graph
from tests.support.samples import load_photo, make_clustered_keys
from tokencut_rt.export.constants import get_cut_constants
from tokencut_rt.export.graph import cut as cut_graph
from tokencut_rt.export.graph import lanczos
from tokencut_rt.export.graph.component import add_component
from tokencut_rt.export.graph.constant_folding import fold_constants
from tokencut_rt.export.graph.resize import add_resize
from tokencut_rt.kernels.cpu import CpuKernels
from tokencut_rt.kernels.cpu.components import extract_seed_component
from tokencut_rt.models.onnx.graph_builder import GraphBuilder
from tokencut_rt.runtime.cut.segmenter import CutSegmenter
from tokencut_rt.runtime.priors.linear import PriorHead
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.result import Detections

CHANNELS = 48
GEOMETRY = Geometry((100, 150), (100, 150), 16)  # its last row and column of patches are partial


@pytest.mark.parametrize(
    ("source_hw", "target_hw"),
    [((96, 128), (48, 64)), ((135, 241), (48, 80)), ((5, 7), (32, 48)), ((1, 90), (16, 16))],
)
def test_resize_matches_runtime(source_hw, target_hw):
    graph = GraphBuilder("resize")
    frames = graph.add_input("frames", np.float32, [2, *source_hw, 3])
    graph.add_output(add_resize(graph, frames, source_hw, target_hw), "resized", [2, *target_hw, 3])
    photos = [load_photo("coffee", source_hw), load_photo("astronaut", source_hw)]
    expected = [Frame(pixels).to_rgb(target_hw) for pixels in photos]
    errors = np.abs(compile_graph(graph)(photos)["resized"] - expected)
    assert errors.max() <= 1
    assert errors.mean() < 1e-3


@cache
def compile_component_graph(grid_hw):
    graph = GraphBuilder("component")
    shape = [1, 1, grid_hw[0] * grid_hw[1]]
    mask, seed = (graph.add_input(name, np.float32, shape) for name in ("mask", "seed"))
    graph.add_output(add_component(graph, mask, seed, grid_hw), "component", shape)
    return compile_graph(graph)


def assert_same_component(mask, seed):
    one_hot = np.arange(mask.size) == seed
    outputs = compile_component_graph(mask.shape)(mask.reshape(1, 1, -1), one_hot[None, None])
    component = outputs["component"]
    np.testing.assert_array_equal(component.reshape(mask.shape), extract_seed_component(mask, seed))


@given(st.sampled_from([(1, 1), (1, 9), (8, 1), (17, 21)]), st.integers(0, 10**6))
def test_component_matches_runtime_on_random_grid(grid_hw, seed):
    random = np.random.default_rng(seed)
    mask = random.random(grid_hw) < 0.62  # near the percolation threshold, where paths are longest
    index = int(random.integers(mask.size))
    mask.flat[index] = True
    assert_same_component(mask, index)


@pytest.mark.parametrize("transposed", [False, True])
def test_component_follows_serpentine_path(transposed):
    mask = np.zeros((21, 17) if transposed else (17, 21), bool)
    mask[::2] = mask[1::4, -1] = mask[3::4, 0] = True
    assert_same_component(np.ascontiguousarray(mask.T) if transposed else mask, 0)


def create_segmenter(unit_count):
    """Create a segmenter whose prior responds to the first cluster of synthetic keys.

    With `unit_count` 3, its presence unit also responds to the second cluster.
    """
    weights = np.zeros((3, CHANNELS + 1), np.float32)
    weights[0, [0, -1]] = 4, -2
    weights[1, [0, -1]] = 1.5, -1.5
    weights[2, 1] = -1
    head = PriorHead(
        weights[0], "synthetic", [], "none", 0, weights[1:] if unit_count == 3 else None
    )
    return CutSegmenter(
        CpuKernels(), Settings(min_confidence=0.01), 0.2, head if unit_count else None
    )


def compile_cut_graph(segmenter, batch=1):
    graph = GraphBuilder("cut")
    keys = graph.add_input("keys", np.float32, [batch, GEOMETRY.node_count, CHANNELS])
    cut_graph.add_cut(graph, get_cut_constants(segmenter, GEOMETRY), keys, batch)
    return compile_graph(graph)


@pytest.mark.parametrize("unit_count", [0, 1, 3], ids=["no prior", "prior", "prior and presence"])
def test_cut_matches_runtime(unit_count):
    segmenter = create_segmenter(unit_count)
    batch = [
        make_clustered_keys(GEOMETRY.node_count, seed, 2 + seed % 3, noise=1.5)
        for seed in range(24)
    ]
    outputs = compile_cut_graph(segmenter, len(batch))(batch)
    assert np.count_nonzero(outputs["scores"]) >= 12
    for index, keys in enumerate(batch):
        detections = segmenter.segment_keys(keys, GEOMETRY.grid_hw, Stopwatch())
        detections = detections.filter_by_confidence(0.01)
        expected = Detections.from_grid_detections(detections, GEOMETRY, {}, None)
        assert outputs["scores"][index, 0] == pytest.approx(expected.confidence.sum(), abs=1e-4)
        np.testing.assert_array_equal(outputs["boxes"][index, 0], expected.xyxy.sum(0))
        np.testing.assert_array_equal(outputs["masks"][index, 0], expected.mask)


def test_cut_finds_no_object_for_uniform_or_non_finite_keys():
    uniform = np.ones((GEOMETRY.node_count, CHANNELS))
    outputs = compile_cut_graph(create_segmenter(0), 3)([uniform, uniform * np.nan, uniform * 0])
    for name in ("scores", "boxes", "masks"):
        assert not outputs[name].any()


def test_cut_scores_zero_when_solver_has_not_converged(monkeypatch):
    keys = [make_clustered_keys(GEOMETRY.node_count, noise=2.0)]
    converged = compile_cut_graph(create_segmenter(0))(keys)
    monkeypatch.setattr(lanczos, "STEP_COUNT", 4)
    unconverged = compile_cut_graph(create_segmenter(0))(keys)
    assert converged["residual"] < lanczos.MAX_RESIDUAL < unconverged["residual"]
    assert converged["scores"] > 0
    assert unconverged["scores"] == 0


def test_constant_folding_keeps_dynamic_and_dequantise_nodes():
    graph = GraphBuilder("folded")
    values = graph.add_input("values", np.float32, [2, 3])
    flipped = graph.add_op("Gather", graph.add_op("Shape", values), graph.add_ints(1, 0))
    weights = graph.add_int8_matrix(np.array([[1, 2], [3, 4]], np.int8), np.ones(2))
    graph.add_op("Neg", values)
    graph.add_output(
        graph.add_op("MatMul", graph.add_op("Reshape", values, flipped), weights), "out", [3, 2]
    )
    fold_constants(graph.model)
    op_types = {node.op_type for node in graph.model.graph.node}
    assert op_types == {"DequantizeLinear", "Reshape", "MatMul", "Identity"}
    assert compile_graph(graph)(np.ones((2, 3)))["out"].tolist() == [[4, 6]] * 3
