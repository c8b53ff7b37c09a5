"""Accuracy on the evaluation data: `accuracy [NAME ...]`, or `accuracy plot RESULTS.json`."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.common import (
    RESULTS_DIRECTORY,
    SMALL_BEST_SETTINGS,
    create_cpu_cut,
    get_data_directory,
    load_results,
    save_results,
)
from tokencut_rt import Detections
from tokencut_rt.evaluation.datasets import ImageSample, open_dataset
from tokencut_rt.evaluation.metrics import is_localised
from tokencut_rt.io.mask_files import read_mask
from tokencut_rt.runtime.structures.boxes import compute_box_iou, compute_mask_iou

DATASETS = ("duts", "pascal-s", "voc", "coco")
CONFIGURATIONS: dict[str, dict[str, object]] = {
    "default, fp32": {"precision": "fp32"},  # first: the reference for the others' boxes
    "default, bf16": {"precision": "bf16"},
    "default, int8": {"precision": "int8"},
    "fast, int8": {"preset": "fast", "precision": "int8"},
    "paper, fp32": {"preset": "paper"},
    "paper + crf, fp32": {"preset": "paper", "refine": "crf"},
    "default + crf, bf16": {"refine": "crf", "precision": "bf16"},
    "best, int8": {"preset": "best", "precision": "int8"},
    "best without crf, int8": {"preset": "best", "refine": None, "precision": "int8"},
    "best at 224 without crf, int8": SMALL_BEST_SETTINGS | {"precision": "int8", "size": 224},
    "best at 168 without crf, int8": SMALL_BEST_SETTINGS | {"precision": "int8"},
}
_PLOTTED_CONFIGURATIONS = {
    "recipe": ("the paper's recipe", "paper, fp32"),
    "default": ("default", "default, bf16"),
    "fast": ("fast", "fast, int8"),
    "best": ("best", "best, int8"),
    "best, 168": ("best at 168, no CRF", "best at 168 without crf, int8"),
}


def score_sample(sample: ImageSample, found: Detections) -> float:
    """Return the mask IoU or, for a sample with only boxes, the CorLoc hit."""
    if sample.mask:
        return compute_mask_iou(found.mask, read_mask(sample.mask, sample.is_graded))
    return float(is_localised(found.xyxy[:1], sample.boxes))


def summarise_scores(datasets: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    results = {name: scores[datasets == name].mean() for name in DATASETS}
    results |= {
        "mean": np.mean(list(results.values())),
        "pooled CorLoc": scores[np.isin(datasets, DATASETS[2:])].mean(),
    }
    return {name: round(100 * float(value), 2) for name, value in results.items()}


def evaluate_configurations(names: list[str]) -> dict[str, object]:
    pairs = []
    for name in DATASETS:
        samples = open_dataset(get_data_directory() / name).samples
        pairs += [(name, sample) for sample in sorted(samples, key=lambda s: s.image.name)]
    datasets, samples = np.array([name for name, _ in pairs]), [sample for _, sample in pairs]
    results, fp32_boxes = {}, None
    for name in names:
        cut = create_cpu_cut(**CONFIGURATIONS[name])
        outputs = zip(samples, cut.map([sample.image for sample in samples]), strict=True)
        rows = [(score_sample(s, f), f.confidence.max(initial=0), f.xyxy) for s, f in outputs]
        scores, confidence, boxes = zip(*rows, strict=True)
        scores = np.array(scores)
        results[name] = summarise_scores(datasets, scores) | {
            "odd half": summarise_scores(datasets[1::2], scores[1::2]),
            "AUROC": round(roc_auc_score(scores >= 0.5, confidence), 3),
            "share with an object": round(float(np.mean([len(b) for b in boxes])), 4),
        }
        fp32_boxes = boxes if name == "default, fp32" else fp32_boxes
        if fp32_boxes and name.startswith("default,"):
            matches = [
                len(a) == len(b) and (compute_box_iou(a, b) >= 0.9).all()
                for a, b in zip(boxes, fp32_boxes, strict=True)
            ]
            results[name]["boxes at IoU >= 0.9 with fp32"] = round(float(np.mean(matches)), 4)
    return results


def plot_accuracy(results: dict[str, Any]) -> None:
    """Plot the mean score of each preset against its 640 x 480 latency from `benchmarks.frame`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes, legend = figure.subplots(), {}
    for name, (label, configuration) in _PLOTTED_CONFIGURATIONS.items():
        time = results["frame: camera frame"][name]["milliseconds"]
        point = time, results["accuracy"][configuration]["mean"]
        method, colour = ("the detector", "C1") if "best" in name else ("the cut", "C0")
        legend[method] = axes.plot(*point, "o", color=colour)[0]
        axes.annotate(label, point, xytext=(0, 7), textcoords="offset points", ha="center", size=9)
    axes.set(
        xscale="log",
        xlabel="milliseconds for 640 x 480, two CPU cores",
        ylabel="mean of two IoUs and two CorLocs",
    )
    axes.set_xticks(ticks := [10, 30, 100, 300, 1000], list(map(str, ticks)))
    axes.minorticks_off()
    axes.margins(0.14)
    axes.grid(alpha=0.3)
    axes.legend(legend.values(), legend, loc="upper left")
    figure.savefig(RESULTS_DIRECTORY.parents[1] / "docs" / "accuracy.png", dpi=120)


if __name__ == "__main__":
    if sys.argv[1:2] == ["plot"]:
        plot_accuracy(json.loads(Path(sys.argv[2]).read_text()))
    else:
        new_results = evaluate_configurations(sys.argv[1:] or list(CONFIGURATIONS))
        save_results("accuracy", load_results().get("accuracy", {}) | new_results)
