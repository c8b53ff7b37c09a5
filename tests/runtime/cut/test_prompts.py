"""The cut's handling of prompts and ignored patches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import make_clustered_keys
from tokencut_rt.kernels.cpu import CpuKernels
from tokencut_rt.runtime.cut.prompts import segment_prompts
from tokencut_rt.runtime.cut.segmenter import CutSegmenter
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.frame import Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.prompt import parse_prompts

# Objects 1 and 2 have equal keys. Object 3 resembles the background, which the first cut groups it with.
LABELS = np.zeros((10, 16), int)
LABELS[1:4, 1:4], LABELS[6:9, 2:6], LABELS[3:7, 10:14] = 1, 2, 3
KEY_BY_LABEL = np.float32([[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]])
KEYS = KEY_BY_LABEL[LABELS.ravel()]
KEYS[LABELS.ravel() == 3] += np.float32([0.3, 0, 0]) * (np.arange(16) < 2)[:, None]
GEOMETRY = Geometry((160, 256), (160, 256), 16)


def create_segmenter(**settings):
    return CutSegmenter(CpuKernels(), Settings(prior=None, **settings), 0.2)


@pytest.mark.parametrize(
    ("prompt", "expected_labels"),
    [
        ({"point": (40, 40)}, [1]),
        ({"point": [(200, 80), (60, 120)]}, [3, 2]),
        ({"box": (20, 85, 110, 155)}, [2]),
        ({"box": (150, 40, 230, 120)}, [3]),
        ({"mask": np.kron(np.roll(LABELS == 3, 1, 1), np.ones((16, 16), bool))}, [3]),
    ],
)
def test_prompt_selects_partition_and_component(prompt, expected_labels):
    detections = segment_prompts(
        create_segmenter(), KEYS, GEOMETRY, parse_prompts(**prompt), Stopwatch()
    )
    assert np.array_equal(detections.masks, [label == LABELS for label in expected_labels])


def test_background_point_selects_background_partition():
    detections = segment_prompts(
        create_segmenter(), KEYS, GEOMETRY, parse_prompts((130, 20)), Stopwatch()
    )
    assert np.array_equal(detections.masks, [np.isin(LABELS, (0, 3))])


def test_prompt_on_uniform_keys_selects_all_allowed_patches():
    detections = segment_prompts(
        create_segmenter(),
        KEYS * 0 + 1,
        GEOMETRY,
        parse_prompts((130, 20)),
        Stopwatch(),
        LABELS > 0,
    )
    assert np.array_equal(detections.masks, [LABELS == 0])
    assert detections.confidence.tolist() == [0]


@pytest.mark.parametrize("settings", [{}, {"split": "kmeans"}, {"method": "lost"}], ids=str)
@given(st.integers(1, 20), st.integers(0, 999))
def test_ignoring_rows_equals_cropping_them(settings, ignored_row_count, seed):
    keys = make_clustered_keys((ignored_row_count + 5) * 8, seed)[
        np.random.default_rng(seed).permutation(8 * ignored_row_count + 40)
    ]
    ignored = np.repeat(np.arange(ignored_row_count + 5) < ignored_row_count, 8).reshape(-1, 8)
    detections = create_segmenter(**settings).segment_keys(
        keys, ignored.shape, Stopwatch(), ignored=ignored
    )
    cropped = create_segmenter(**settings).segment_keys(keys[-40:], (5, 8), Stopwatch())
    assert np.array_equal(
        detections.masks, np.pad(cropped.masks, ((0, 0), (ignored_row_count, 0), (0, 0)))
    )
    assert np.array_equal(detections.confidence, cropped.confidence)


def test_maskcut_excludes_ignored_object():
    detections = create_segmenter(max_objects=2).segment_keys(
        KEYS, LABELS.shape, Stopwatch(), ignored=LABELS == 1
    )
    assert sorted(np.unique(LABELS[mask]).item() for mask in detections.masks) == [2, 3]
    assert not len(
        create_segmenter().segment_keys(KEYS, LABELS.shape, Stopwatch(), ignored=LABELS >= 0).masks
    )
