import numpy as np
import onnx
import pytest

from tests.export.helpers import load_runner
from tokencut_rt.export.graph.lowering import lower_operators
from tokencut_rt.models.onnx.graph_builder import GraphBuilder


@pytest.mark.parametrize("engine", ["openvino", "opencv"])
def test_lowered_top_k_and_gather_are_a_stable_sort(tmp_path, engine):
    graph = GraphBuilder("sort")
    rows = graph.add_input("frames", np.float32, [3, 40, 2])
    keys = graph.add_op("Squeeze", graph.add_slice(rows, 2, 0, 1), graph.add_ints(2))
    top_keys, order = graph.add_node(2, "TopK", keys, graph.add_ints(25), axis=1)
    order = graph.add_op("Unsqueeze", order, graph.add_ints(2))
    order = graph.add_op("Expand", order, graph.add_ints(1, 1, 2))
    graph.add_output(graph.add_op("GatherElements", rows, order, axis=1), "rows", [3, 25, 2])
    graph.add_output(top_keys, "keys", [3, 25])
    lower_operators(graph.model)
    onnx.save(graph.model, tmp_path / "sort.onnx")

    values = np.random.default_rng(0).integers(-9, 9, (3, 40, 2)).astype(np.float32)
    order = np.argsort(-values[:, :, :1], 1, kind="stable")[:, :25]
    top_rows, top_keys = load_runner(tmp_path / "sort.onnx", engine)(values)
    np.testing.assert_array_equal(top_rows, np.take_along_axis(values, order, 1))
    np.testing.assert_array_equal(top_keys, top_rows[:, :, 0])
