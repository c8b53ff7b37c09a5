import numpy as np
import pytest

from tests.support.galleries import create_descriptors, create_gallery
from tokencut_rt.evaluation.naming import LabelledObjects, score_drawn_galleries, score_gallery
from tokencut_rt.models.detector import SHIPPED_BACKBONE


def create_objects(kinds, class_names):
    rows = [create_descriptors(kind, seed=index + 1) for index, kind in enumerate(kinds)]
    return LabelledObjects(np.vstack(rows), np.array(list(class_names)), np.arange(len(kinds)))


def test_scores_count_right_wrong_and_missing_names():
    gallery = create_gallery(a=create_descriptors(0), b=create_descriptors(1))
    true = create_objects([0, 0, 0, 1, 1, 2], "aaaabc")
    detected = create_objects([0, 0, 1, 7, 1, 8, 9, 0], "aaaabccc")
    assert score_gallery(gallery, true, detected) == pytest.approx(
        {
            "closed-set accuracy": (75 + 100) / 2,
            "right name": 60,
            "wrong name": 20,
            "unknown stays unnamed": 200 / 3,
        }
    )


def test_examples_are_never_scored_as_queries():
    unrelated = create_objects(range(6), "aaabbb")
    scores = score_drawn_galleries(SHIPPED_BACKBONE, unrelated, 1, unrelated, unrelated)
    assert scores["right name"] == 0
