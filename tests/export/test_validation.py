"""The export refuses a single-file model that is broken on any probe frame."""

import numpy as np
import pytest

from tests.support.tiny_vit import save_tiny_vit
from tokencut_rt import TokenCutError
from tokencut_rt.export import end_to_end, export_model
from tokencut_rt.models.onnx.graph_builder import GraphBuilder

SIDE = 96


@pytest.mark.parametrize(
    ("name", "factors", "message"),
    [
        ("scores", [[0], [1]], "gives no object where the runtime gives the box"),
        ("scores", [[1], [0.5]], "where the runtime gives the box"),
        ("scores", [[1], [np.nan]], "non-finite scores"),
        ("boxes", [[[1]], [[0.5]]], "where the runtime gives the box"),
        ("masks", [[[[0]]], [[[1]]]], "a mask whose IoU with the runtime's is 0.00"),
    ],
)
def test_file_that_is_wrong_on_one_probe_is_refused(tmp_path, monkeypatch, name, factors, message):
    add_output = GraphBuilder.add_output

    def add_broken_output(graph, value, output_name, shape):
        if output_name == name:
            value = graph.add_op("Mul", value, graph.add_floats(factors))
        add_output(graph, value, output_name, shape)

    def build_broken_file(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(GraphBuilder, "add_output", add_broken_output)
            return build_single_file(*arguments)

    build_single_file = end_to_end.build_single_file
    monkeypatch.setattr(end_to_end, "build_single_file", build_broken_file)
    settings = {"backbone": str(save_tiny_vit(tmp_path)), "prior": None, "min_confidence": 0}
    with pytest.raises(TokenCutError, match=message):
        export_model(onnx=tmp_path / "m.onnx", size_wh=(SIDE, SIDE), size=SIDE, batch=2, **settings)
    assert not (tmp_path / "m.onnx").exists()
