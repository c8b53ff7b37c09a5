"""The single-file model's object selection, compared with the runtime's."""

import numpy as np
import pytest

from tests.export.helpers import compile_graph
from tokencut_rt.export.constants import get_selection_constants
from tokencut_rt.export.graph.constant_folding import fold_constants
from tokencut_rt.export.graph.objects import add_object_selection
from tokencut_rt.models.detector import CANDIDATE_COUNT
from tokencut_rt.models.onnx.graph_builder import GraphBuilder
from tokencut_rt.runtime.detector.selection import select_objects
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.packed_masks import PackedMasks

CELLS_HW = 16, 22
RESIZED = Geometry((240, 320), (112, 154), 14)
PADDED = Geometry((101, 143), (101, 143), 14)


def make_candidates(seed):
    """Return descending scores and the logits of overlapping discs, some empty or with an outlier cell."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[: CELLS_HW[0], : CELLS_HW[1]]
    centre_y, centre_x, radius = rng.uniform((0, 0, -1), (*CELLS_HW, 5), (CANDIDATE_COUNT, 3)).T
    logits = radius - np.hypot(y[..., None] - centre_y, x[..., None] - centre_x)
    logits = np.ascontiguousarray(logits.transpose(2, 0, 1), np.float32)
    logits[::3, 3, 4] = rng.uniform(0.5, 2, len(logits[::3]))
    return np.sort(rng.random(CANDIDATE_COUNT, np.float32) ** 4)[::-1], logits


@pytest.mark.parametrize(
    ("geometry", "min_confidence", "max_objects"),
    [(RESIZED, 0.5, 100), (PADDED, 0.5, 4), (RESIZED, 0.5, 1), (PADDED, 0.05, 30)],
)
def test_object_selection_matches_runtime(geometry, min_confidence, max_objects):
    settings = Settings(min_confidence=min_confidence, max_objects=max_objects)
    batch = [make_candidates(seed) for seed in range(8)]
    batch.append((batch[0][0] * 0.01, batch[0][1]))  # an empty scene
    graph = GraphBuilder("objects")
    scores = graph.add_input("candidate_scores", np.float32, [len(batch), CANDIDATE_COUNT])
    logits = graph.add_input("logits", np.float32, [len(batch), CANDIDATE_COUNT, *CELLS_HW])
    add_object_selection(
        graph, get_selection_constants(settings, geometry), scores, logits, len(batch)
    )
    fold_constants(graph.model)
    outputs = compile_graph(graph)(*zip(*batch, strict=True))

    for index, (scores, logits) in enumerate(batch):
        scores, logits = select_objects(scores, logits, min_confidence, max_objects)
        packed = PackedMasks.from_logits(logits, geometry)
        count = np.count_nonzero(packed.is_nonempty)
        assert (count == 0) == (index == 8)
        np.testing.assert_array_equal(outputs["scores"][index, :count], scores[packed.is_nonempty])
        np.testing.assert_allclose(
            outputs["boxes"][index, :count], packed.xyxy[packed.is_nonempty], atol=1
        )
        if geometry is RESIZED:
            masks = outputs["masks"][index, :count]
            np.testing.assert_allclose(masks, logits[packed.is_nonempty], atol=1e-4)
        assert not outputs["scores"][index, count:].any()
        assert not outputs["boxes"][index, count:].any()
        assert (outputs["masks"][index, count:] < 0).all()
