"""Scorers of a `TokenCut` on an image dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import TokenCutError
from tokencut_rt.evaluation.coco_ap import CocoEvaluator
from tokencut_rt.evaluation.datasets import ImageDataset, ImageSample
from tokencut_rt.evaluation.metrics import (
    compute_f_measure_curve,
    compute_overlap,
    find_thin_pixels,
    is_localised,
)
from tokencut_rt.evaluation.prompts import read_counted_pixels, simulate_correction, simulate_prompt
from tokencut_rt.io.coco_annotations import decode_segmentation
from tokencut_rt.io.decoding.depth_files import read_depth
from tokencut_rt.io.decoding.image_files import decode_image
from tokencut_rt.io.decoding.scaling import PixelScaler
from tokencut_rt.io.mask_files import read_labels, read_mask
from tokencut_rt.io.sources.depth_pairs import DepthSource
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.structures.prompt import Prompt
from tokencut_rt.runtime.structures.result import Detections, add_error_source, unwrap_or_raise

MIN_PROMPTED_AREA = 32 * 32  # in pixels; COCO's upper limit for small objects
_REPORTED_CLICK_COUNTS = 3, 5
_AP_MIN_CONFIDENCE = 0.05  # as in detectron2 and MMDetection


def get_evaluation_settings(dataset: ImageDataset, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` with a lower default `min_confidence` if the detector's AP will be scored."""
    settings = Settings.from_preset(**keywords)
    if dataset.kind == "coco" and settings.uses_detector and settings.max_objects > 1:
        return {"min_confidence": _AP_MIN_CONFIDENCE} | keywords
    return keywords


class ImageScorer:
    """Computes the metrics of the dataset's kind. Exhaust `run()`, then call `compute_scores()`.

    An image that fails, or in which no object is detected, scores 0. Thin-pixel recall pools the
    pixels of the images that did not fail.
    """

    def __init__(
        self, cut: TokenCut, dataset: ImageDataset, depth: DepthSource | None = None
    ) -> None:
        self.cut, self.dataset, self.depth = cut, dataset, depth or DepthSource()
        self._image_count = len(dataset.samples)
        if dataset.kind == "saliency":
            metrics, self._score_image = ["max F", "IoU", "accuracy"], self._score_mask
        elif dataset.kind == "instances":
            metrics, self._score_image = ["overlap F", "%75"], self._score_instances
        else:
            metrics = ["CorLoc", "CorLoc, any box"] if cut.settings.max_objects > 1 else ["CorLoc"]
            self._score_image = self._score_boxes
            self._image_count = sum(len(sample.boxes) > 0 for sample in dataset.samples)
        self._sums: dict[str, float | np.ndarray] = dict.fromkeys(metrics, 0.0)
        self._grasp_hits: list[bool] = []
        self._thin_pixel_count = self._recalled_thin_pixel_count = 0
        self._coco = CocoEvaluator(dataset.samples) if dataset.kind == "coco" else None

    def run(self) -> Iterator[TokenCutError | None]:
        """Score each image, and yield its error or None."""
        images = self.depth.attach_depth([sample.image for sample in self.dataset.samples])
        for index, result in enumerate(self.cut.map(images, return_errors=True)):
            try:
                self._score_image(index, unwrap_or_raise(result))
            except TokenCutError as error:
                yield error
            else:
                yield None

    def compute_scores(self) -> dict[str, float]:
        """Return percentages by metric name."""
        # The sum for "max F" is a curve over thresholds; the other sums are scalars.
        count = self._image_count
        scores = {name: 100 * float(np.max(total)) / count for name, total in self._sums.items()}
        if thin_count := self._thin_pixel_count:
            scores["thin-pixel recall"] = 100 * self._recalled_thin_pixel_count / thin_count
        if self._grasp_hits:
            scores["grasps on their object"] = 100 * float(np.mean(self._grasp_hits))
        return scores | (self._coco.compute_scores() if self._coco else {})

    def _score_boxes(self, index: int, result: Detections) -> None:
        sample = self.dataset.samples[index]
        result = self._match_orientation(sample, result, sample.size_wh or result.size_wh)
        self._sums["CorLoc"] += is_localised(result.xyxy[:1], sample.boxes)
        if "CorLoc, any box" in self._sums:
            self._sums["CorLoc, any box"] += is_localised(result.xyxy, sample.boxes)
        if self._coco:
            self._coco.add_detections(index, result)

    def _score_mask(self, index: int, result: Detections) -> None:
        sample = self.dataset.samples[index]
        true_mask = read_mask(sample.mask or "", sample.is_graded)
        result = self._match_orientation(sample, result, true_mask.shape[::-1])
        self._sums["max F"] += compute_f_measure_curve(result.soft_mask, true_mask)
        self._sums["IoU"] += compute_mask_iou(result.mask, true_mask)
        self._sums["accuracy"] += (result.mask == true_mask).mean()
        self._count_thin_pixels(result, find_thin_pixels(true_mask))

    def _score_instances(self, index: int, result: Detections) -> None:
        sample = self.dataset.samples[index]
        true_labels = read_labels(sample.mask or "")
        result = self._match_orientation(sample, result, true_labels.shape[::-1])
        valid = read_depth(sample.depth) > 0 if sample.depth else None
        if valid is not None and valid.shape != true_labels.shape:
            raise TokenCutError(f"{sample.depth} has shape {valid.shape}, unlike {sample.mask}")
        score = compute_overlap(result.labels, true_labels, valid)
        self._sums["overlap F"] += score.f_measure
        self._sums["%75"] += score.accurate_fraction
        self._count_thin_pixels(result, find_thin_pixels(true_labels) & (valid is None or valid))
        if result.placement is not None:
            for label, true_label in score.matches.items():
                x, y = result.placement.grasp.pixel[label - 1]
                self._grasp_hits.append(bool(x >= 0 and true_labels[y, x] == true_label))

    def _count_thin_pixels(self, result: Detections, is_thin: np.ndarray) -> None:
        self._thin_pixel_count += int(np.count_nonzero(is_thin))
        self._recalled_thin_pixel_count += int(np.count_nonzero(is_thin & result.mask))

    def _match_orientation(
        self, sample: ImageSample, result: Detections, size_wh: tuple[int, ...]
    ) -> Detections:
        """Return `result` or, if its size is not the annotated `size_wh`, run again at that size."""
        if result.size_wh == size_wh:
            return result
        return self.cut(load_as_annotated(sample, size_wh, self.cut.settings))


class PromptScorer:
    """Computes the mean IoU of the ground-truth objects, except small ones, with prompted masks.

    Void pixels do not count. After a first click, each further one is at the deepest error.
    """

    def __init__(self, cut: TokenCut, dataset: ImageDataset, prompt_kind: str) -> None:
        self.cut, self.dataset, self.prompt_kind = cut, dataset, prompt_kind
        self._iou_sums, self._object_count = np.zeros(max(_REPORTED_CLICK_COUNTS)), 0

    def run(self) -> Iterator[TokenCutError | None]:
        """Score each image, and yield its error or None."""
        for sample in self.dataset.samples:
            try:
                self._score_sample(sample)
            except TokenCutError as error:
                yield error
            else:
                yield None

    def compute_scores(self) -> dict[str, float]:
        if not self._object_count:
            raise TokenCutError(f"{self.dataset.root} has no mask larger than 32 x 32 pixels")
        means = (100 * self._iou_sums / self._object_count).tolist()
        counts = _REPORTED_CLICK_COUNTS if self.prompt_kind == "click" else ()
        return {"mean IoU": means[0]} | {f"mean IoU after {n} clicks": means[n - 1] for n in counts}

    def _score_sample(self, sample: ImageSample) -> None:
        masks = [mask for mask in self._iter_true_masks(sample) if mask.sum() > MIN_PROMPTED_AREA]
        if not masks:
            return
        self._object_count += len(masks)
        rgb = load_as_annotated(sample, masks[0].shape[::-1], self.cut.settings)
        is_counted = np.ones_like(masks[0])
        if sample.mask and self.dataset.kind != "saliency":
            is_counted = read_counted_pixels(sample.mask, read_labels(sample.mask))
        for mask in masks:
            if self.prompt_kind == "click":
                self._iou_sums += self._score_clicks(rgb, mask, is_counted)
            else:
                result = self.cut(rgb, **simulate_prompt(self.prompt_kind, mask))
                self._iou_sums[0] += compute_mask_iou(result.mask & is_counted, mask)

    def _score_clicks(
        self, rgb: np.ndarray, truth: np.ndarray, is_counted: np.ndarray
    ) -> list[float]:
        """Return the IoU after each click."""
        points: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        predicted, ious = np.zeros_like(truth), []
        for _ in self._iou_sums:
            if correction := simulate_correction(predicted, truth):
                points[correction[1]].append(correction[0])
                predicted = (
                    self.cut(rgb, prompt=Prompt(points[True], points[False])).mask & is_counted
                )
            ious.append(compute_mask_iou(predicted, truth))
        return ious

    def _iter_true_masks(self, sample: ImageSample) -> Iterator[np.ndarray]:
        if sample.mask and self.dataset.kind == "saliency":
            yield read_mask(sample.mask, sample.is_graded)
        elif sample.mask:
            labels = read_labels(sample.mask)
            yield from (labels == label for label in np.unique(labels) if label)
        for item in sample.annotations:
            if sample.size_wh and item["segmentation"] and not item["iscrowd"]:
                yield decode_segmentation(item["segmentation"], sample.size_wh[::-1])


def load_as_annotated(
    sample: ImageSample, size_wh: tuple[int, ...], settings: Settings
) -> np.ndarray:
    """Load the RGB image in the orientation that has `size_wh`: some annotation tools ignore EXIF."""
    try:
        pixels = decode_image(sample.image)
        if pixels.shape[1::-1] != size_wh:
            pixels = decode_image(sample.image, upright=False)
        if pixels.shape[1::-1] != size_wh:
            raise TokenCutError(
                f"its size is {pixels.shape[1::-1]}, but its labels are for {size_wh}"
            )
        return to_frame(pixels, scaler=PixelScaler(settings.pixel_range)).to_rgb()
    except TokenCutError as error:
        raise add_error_source(str(sample.image), error) from error
