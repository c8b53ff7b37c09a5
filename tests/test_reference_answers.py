"""The `paper` preset against the authors' answers and scores, on every reference image."""

import json
from hashlib import sha256

import numpy as np
import pytest

from tests.support.samples import call_cli, get_data_path, load_golden_answers, unpack_mask
from tokencut_rt import TokenCut
from tokencut_rt.runtime.engines.openvino import OpenVinoEngine
from tokencut_rt.runtime.structures.boxes import compute_box_iou

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def cache_engine_outputs():
    """Run the backbone once for each image, since these tests share their images and their model."""
    run, outputs = OpenVinoEngine.run, {}

    def run_once(engine, frames):
        key = engine.precision, frames.shape, sha256(frames.tobytes()).digest()
        if key not in outputs:
            outputs[key] = run(engine, frames)
        return {name: array.copy() for name, array in outputs[key].items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpenVinoEngine, "run", run_once)
        yield
    outputs.clear()


@pytest.mark.parametrize(("solver", "stride"), [("lanczos", 1), ("lobpcg", 20)])
def test_paper_preset_matches_reference_masks(solver, stride):
    images, references = zip(*load_golden_answers("tokencut", stride), strict=True)
    matches = [
        (
            detections.patch_masks[0] == unpack_mask(reference["mask_hex"], reference["grid_hw"])
        ).all()
        and detections.xyxy.tolist() == [reference["box_xyxy"]]
        for detections, reference in zip(
            TokenCut("paper", precision="fp32", solver=solver).map(images), references, strict=True
        )
    ]
    assert np.mean(matches) >= 0.995


def test_auto_precision_preserves_reference_boxes():
    images, references = zip(*load_golden_answers("tokencut", 8), strict=True)
    cut = TokenCut(size="native", prior=None, min_confidence=0)  # `paper`, with auto precision
    results = zip(cut.map(images), references, strict=True)
    ious = [compute_box_iou(result.xyxy, reference["box_xyxy"]) for result, reference in results]
    assert np.mean([iou >= 0.9 for iou in ious]) >= 0.95


def test_lost_matches_reference_boxes():
    images, references = zip(*load_golden_answers("lost"), strict=True)
    assert len(images) >= 20
    results = zip(TokenCut("paper", method="lost").map(images), references, strict=True)
    matches = [result.xyxy.tolist() == [reference["box_xyxy"]] for result, reference in results]
    assert np.mean(matches) >= 0.98


@pytest.mark.parametrize(
    ("name", "metric", "score"),
    [("voc", "CorLoc", 68.0), ("coco", "CorLoc", 49.4), ("pascal-s", "IoU", 59.1)],
)
def test_eval_command_reproduces_reference_scores(name, metric, score):
    process = call_cli("eval", get_data_path("data", name), "--preset", "paper", "--json")
    assert json.loads(process.stdout)["scores"][metric] == pytest.approx(score, abs=0.06)
