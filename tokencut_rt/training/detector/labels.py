"""Pseudo-label maps of the training images, from the cut's masks or the head's predictions."""

import cv2
import numpy as np
import torch

from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE
from tokencut_rt.runtime.detector.decoding import decode_prediction
from tokencut_rt.runtime.detector.head import DetectorHead
from tokencut_rt.runtime.detector.selection import select_objects
from tokencut_rt.runtime.structures.resampling import resize_bilinear
from tokencut_rt.training.detector.provenance import IGNORE_LABEL, LABEL_MAP_SIZE
from tokencut_rt.training.detector.workspace import FEATURE_SCALE
from tokencut_rt.training.presence import compute_border_fraction

_SHAPE = LABEL_MAP_SIZE, LABEL_MAP_SIZE
_MAX_OBJECTS = 100
_MIN_OBJECT_CONFIDENCE = 0.3  # a mask of the cut under this gets IGNORE_LABEL
_MIN_CUTOUT_CONFIDENCE = 0.45
_MIN_CUTOUT_AREA_FRACTION = 0.03
_MAX_CUTOUT_BORDER_FRACTION = 0.12
_MIN_COMPONENT_FRACTION = 0.25  # of a mask's largest component
_MAX_BACKGROUND_SCORE = 0.15  # a predicted mask that scores higher is not labelled as background


def rasterise_masks(masks: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Convert (n, H, W) `masks` to a uint8 label map. Earlier masks win where they overlap."""
    labels = np.zeros(_SHAPE, np.uint8)
    for index in reversed(range(min(len(masks), _MAX_OBJECTS))):
        mask = cv2.resize(masks[index] * np.uint8(255), _SHAPE, interpolation=cv2.INTER_AREA) > 127
        labels[mask] = index + 1 if confidence[index] >= _MIN_OBJECT_CONFIDENCE else IGNORE_LABEL
    return _split_components(labels)


def _split_components(labels: np.ndarray) -> np.ndarray:
    """Give each large component of a mask a separate label: most are distinct, similar objects."""
    object_labels = np.setdiff1d(labels, (0, IGNORE_LABEL)).tolist()
    unused = iter(range(max(object_labels, default=0) + 1, IGNORE_LABEL))
    for label in object_labels:
        _, components = cv2.connectedComponents((labels == label).view(np.uint8))
        areas = np.bincount(components.ravel())[1:]
        for index in np.argsort(-areas)[1:]:
            is_small = areas[index] < _MIN_COMPONENT_FRACTION * areas.max()
            labels[components == index + 1] = (
                IGNORE_LABEL if is_small else next(unused, IGNORE_LABEL)
            )
    return labels


def is_cutout(labels: np.ndarray, confidence: np.ndarray) -> bool:
    """Return whether object 1 is large, untruncated and confident enough to paste into scenes."""
    mask = labels == 1
    is_large = mask.mean() > _MIN_CUTOUT_AREA_FRACTION
    is_untruncated = compute_border_fraction(mask) < _MAX_CUTOUT_BORDER_FRACTION
    return bool(is_large and is_untruncated and confidence[0] > _MIN_CUTOUT_CONFIDENCE)


@torch.inference_mode()
def predict_labels(head: DetectorHead, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label map that `head` predicts from int8 `features`, and each object's confidence."""
    standardised = torch.from_numpy(features).to(head.mean.device)[None] * FEATURE_SCALE
    outputs = decode_prediction(head(standardised))
    scores, logits = (outputs[name][0].cpu().numpy() for name in ("scores", "masks"))
    labels = np.zeros(_SHAPE, np.uint8)
    if (is_candidate := scores > _MAX_BACKGROUND_SCORE).any():
        labels[resize_bilinear(logits[is_candidate].max(0), _SHAPE) > 0] = IGNORE_LABEL
    confidence, logits = select_objects(scores, logits, DEFAULT_MIN_CONFIDENCE, _MAX_OBJECTS)
    for label, mask_logits in enumerate(logits, 1):
        labels[resize_bilinear(mask_logits, _SHAPE) > 0] = label
    return _split_components(labels), confidence
