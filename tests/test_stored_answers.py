"""Stored results on real weights, so that `make test` checks accuracy without the evaluation data."""

import json

import numpy as np
import pytest
import skimage.data

from tests.support.samples import ROOT, unpack_mask
from tokencut_rt import TokenCut
from tokencut_rt.runtime.structures.boxes import compute_box_iou

ANSWERS = json.loads((ROOT / "tests/stored/answers.json").read_text())
DEFAULT_BOXES = {"chelsea": [0, 0, 384, 288], "coffee": [144, 16, 480, 320]}  # the cat; the cup


@pytest.fixture(scope="module")
def default_cut():
    """The default settings, which select the GPU if there is one, and the fastest precision."""
    with TokenCut() as cut:
        yield cut


@pytest.mark.parametrize("name", ANSWERS)
def test_paper_preset_reproduces_stored_mask(paper_cut, name):
    answer = ANSWERS[name]
    found = paper_cut(getattr(skimage.data, name)())
    assert found.xyxy.tolist() == [answer["box_xyxy"]]
    # Another CPU's rounding can move a patch that lies at the bipartition threshold.
    assert (found.patch_masks[0] != unpack_mask(answer["mask_hex"], answer["grid_hw"])).sum() <= 2


@pytest.mark.parametrize("name", DEFAULT_BOXES)
def test_default_settings_reproduce_stored_box(default_cut, name):
    found = default_cut(getattr(skimage.data, name)())
    assert len(found) == 1
    assert compute_box_iou(found.xyxy, np.array([DEFAULT_BOXES[name]])).item() >= 0.85
