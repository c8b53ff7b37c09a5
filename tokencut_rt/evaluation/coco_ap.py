"""Class-agnostic COCO AP and AR, computed by pycocotools."""

import io
import logging
from contextlib import redirect_stdout

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tokencut_rt.evaluation.datasets import ImageSample
from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.io.sinks.coco import to_coco_annotation
from tokencut_rt.runtime.structures.result import Detections

log = logging.getLogger(__name__)
_STATS_INDICES = {"AP": 0, "AP50": 1, "AR": 8}  # into `COCOeval.stats`
_SIZE_STATS_INDICES = {"AR small": 9, "AR medium": 10, "AR large": 11}


class CocoEvaluator:
    """Scores boxes, and also masks if every ground-truth object has one."""

    def __init__(self, samples: list[ImageSample]) -> None:
        self._images = []
        self._ground_truth = []
        self._predictions: list[JsonObject] = []
        for index, sample in enumerate(samples):
            width, height = sample.size_wh or (0, 0)
            self._images.append({"id": index, "width": width, "height": height})
            self._ground_truth += [item | {"image_id": index} for item in sample.annotations]
        self._iou_types = {"bbox": "box"}
        maskless = [item for item in self._ground_truth if not item["segmentation"]]
        if not maskless and all(sample.size_wh for sample in samples):
            self._iou_types["segm"] = "mask"
        elif 0 < len(maskless) < len(self._ground_truth):
            log.warning(
                "scoring boxes only: %d of %d ground-truth objects have no mask, the first in %s",
                len(maskless),
                len(self._ground_truth),
                samples[maskless[0]["image_id"]].image,
            )

    def add_detections(self, sample_index: int, detections: Detections) -> None:
        fields = {"image_id": sample_index, "iscrowd": 0}
        for index in range(len(detections)):
            self._predictions.append(to_coco_annotation(detections, index) | fields)

    def compute_scores(self) -> dict[str, float]:
        """Return percentages by name, such as "box AP50" and "mask AR"."""
        scores = {}
        for iou_type, prefix in self._iou_types.items():
            with redirect_stdout(io.StringIO()):
                indices = map(self._build_index, (self._ground_truth, self._predictions))
                evaluation = COCOeval(*indices, iou_type)
                evaluation.evaluate()
                evaluation.accumulate()
                evaluation.summarize()
            for metric, index in _STATS_INDICES.items():
                scores[f"{prefix} {metric}"] = 100 * max(0.0, float(evaluation.stats[index]))
            for metric, index in _SIZE_STATS_INDICES.items():
                if (recall := float(evaluation.stats[index])) >= 0:  # -1 with no object of the size
                    scores[f"{prefix} {metric}"] = 100 * recall
        return scores

    def _build_index(self, annotations: list[JsonObject]) -> COCO:
        items = [item | {"id": id, "category_id": 1} for id, item in enumerate(annotations, 1)]
        coco = COCO()
        coco.dataset = {"images": self._images, "annotations": items, "categories": [{"id": 1}]}
        coco.createIndex()
        return coco
