"""The contact sheet of a training run: scenes, initial labels and the trained head's predictions."""

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tokencut_rt.runtime.detector.head import DetectorHead
from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.drawing import draw_overlay
from tokencut_rt.training.detector.labels import predict_labels
from tokencut_rt.training.detector.provenance import IGNORE_LABEL
from tokencut_rt.training.detector.run import TrainingRun

_COLUMN_COUNT = 8
_THUMBNAIL_SIZE = 240


def render_contact_sheet(run: TrainingRun, head: DetectorHead) -> Image.Image:
    images, scene_count = run.load_source_images(), min(_COLUMN_COUNT, run.schedule.scenes)
    scenes = [run.compose_scene(images, index) for index in range(scene_count)]
    indices = run.sample_image_indices(_COLUMN_COUNT)
    rgbs = [run.load_rgb(index) for index in indices]
    predictions = [predict_labels(head, run.load_features(index))[0] for index in indices]
    rows = {
        "scene": [(rgb, source.compute_instance_map(images.labels)) for rgb, source in scenes],
        "first labels": list(zip(rgbs, images.labels[indices], strict=True)),
        "detector": list(zip(rgbs, predictions, strict=True)),
    }
    size = _THUMBNAIL_SIZE
    sheet = Image.new("RGB", (_COLUMN_COUNT * size, len(rows) * size))
    for row, (title, pairs) in enumerate(rows.items()):
        for column, (rgb, labels) in enumerate(pairs):
            thumbnail = ImageOps.pad(_draw_labels(rgb, labels), (size, size))
            sheet.paste(thumbnail, (column * size, row * size))
        ImageDraw.Draw(sheet).text(
            (4, row * size + 4), title, "white", stroke_width=1, stroke_fill=0
        )
    return sheet


def _draw_labels(rgb: np.ndarray, labels: np.ndarray) -> Image.Image:
    labels = cv2.resize(labels.astype(np.int32), rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    objects = []
    for object_id, label in enumerate(np.setdiff1d(labels, (-1, 0, IGNORE_LABEL)), 1):
        left, top, right, bottom = box = compute_bounding_box(mask := labels == label)
        objects.append((object_id, box, mask[top:bottom, left:right]))
    return draw_overlay(rgb, objects)
