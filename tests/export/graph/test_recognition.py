import numpy as np
import onnx
import pytest

from tests.export.helpers import load_runner
from tests.support.galleries import create_descriptors, create_gallery
from tokencut_rt import TokenCutError
from tokencut_rt.export.constants import get_gallery_constants
from tokencut_rt.export.graph.lowering import lower_operators
from tokencut_rt.export.graph.recognition import add_matching
from tokencut_rt.models.onnx.graph_builder import GraphBuilder


@pytest.mark.parametrize("engine", ["openvino", "opencv"])
@pytest.mark.parametrize("example_counts", [[1], [3], [5, 1, 2, 1, 6]])
def test_matching_agrees_with_runtime(tmp_path, example_counts, engine):
    classes = {f"c{k}": create_descriptors(k, n, 0.6) for k, n in enumerate(example_counts)}
    if len(classes) > 1:  # a rival that differs from the last class mainly in colour
        classes["rival"] = create_descriptors(len(classes) - 1, 1, 1.2, colour_bin=1, seed=2)
    gallery = create_gallery(**classes)
    views = [(0.3, 0), (0.9, 0), (1.4, 0), (0.3, 1)]  # the noise and the colour
    queries = np.vstack(
        [create_descriptors(k, 2, *view, seed=1) for k in range(6) for view in views]
    )
    graph = GraphBuilder("matching")
    descriptors = graph.add_input("frames", np.float32, [1, *queries.shape])
    outputs = add_matching(graph, get_gallery_constants(gallery), descriptors)
    for name, values in zip(("ids", "scores"), outputs, strict=True):
        graph.add_output(values, name, [1, len(queries), 1])
    lower_operators(graph.model)
    onnx.save(graph.model, tmp_path / "matching.onnx")

    ids, scores = map(np.ravel, load_runner(tmp_path / "matching.onnx", engine)(queries[None]))
    expected = gallery.match_objects(queries)
    np.testing.assert_allclose(scores, expected.scores, atol=0.01)
    assert (ids == expected.ids)[abs(scores - 0.5) > 0.01].all()
    assert set(ids) >= set(range(-1, len(example_counts)))


def test_empty_gallery_is_refused():
    with pytest.raises(TokenCutError, match="is empty"):
        get_gallery_constants(create_gallery())
