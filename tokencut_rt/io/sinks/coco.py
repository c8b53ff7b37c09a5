"""Conversion of results to COCO annotations and JSON records."""

import numpy as np
from pycocotools import mask as coco_mask

from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.runtime.structures.result import Detections


def encode_mask(mask: np.ndarray) -> JsonObject:
    """Encode an (H, W) bool `mask` as compressed RLE."""
    encoded = coco_mask.encode(np.asfortranarray(mask).view(np.uint8))
    return {"size": [int(side) for side in encoded["size"]], "counts": encoded["counts"].decode()}


def decode_mask(encoded: JsonObject) -> np.ndarray:
    return np.ascontiguousarray(coco_mask.decode(encoded))


def to_coco_annotation(result: Detections, index: int) -> JsonObject:
    """Return the COCO `bbox`, `area`, `score` and `segmentation` of the object at `index`."""
    left, top, right, bottom = result.xyxy[index].tolist()
    cropped_mask = result.mask_in_box(index)
    mask = np.zeros(result.size_wh[::-1], bool, order="F")  # one mask at a time, to limit memory
    mask[top:bottom, left:right] = cropped_mask
    return {
        "bbox": [left, top, right - left, bottom - top],
        "area": int(np.count_nonzero(cropped_mask)),
        "score": round(float(result.confidence[index]), 4),
        "segmentation": encode_mask(mask),
    }


def to_json_record(result: Detections, with_masks: bool) -> JsonObject:
    """Return the JSON record of `result`. If `with_masks`, add each object's mask as RLE."""
    record = result.to_dict()
    if with_masks:
        for index, item in enumerate(record["objects"]):
            item["segmentation"] = to_coco_annotation(result, index)["segmentation"]
    return record
