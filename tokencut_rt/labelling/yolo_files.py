"""Labels in the Ultralytics YOLO format."""

import sys
from collections.abc import Iterable

import numpy as np
import yaml

from tokencut_rt.io.sinks.coco import decode_mask
from tokencut_rt.labelling.categories import DEFAULT_CLASS_NAME, Categories
from tokencut_rt.labelling.journal import ImageLabel
from tokencut_rt.labelling.polygons import extract_polygons, merge_polygons


def format_data_yaml(has_val: bool, names: list[str]) -> str:
    """Format data.yaml. Ultralytics requires `val`, and without `path` uses the file's directory."""
    val_subset = "val" if has_val else "train"
    # Quoted, a name such as `no` or `1e3` is text in every version of YAML.
    style = None if names == [DEFAULT_CLASS_NAME] else '"'
    text = yaml.safe_dump(names, default_style=style, default_flow_style=True, width=sys.maxsize)
    return f"train: images/train\nval: images/{val_subset}\nnc: {len(names)}\nnames: {text}"


def format_boxes(label: ImageLabel, categories: Categories) -> str:
    shapes = []
    for class_id, item in categories.iter_objects(label):
        corner, size = np.reshape(item["bbox"], (2, 2))
        shapes.append((class_id, np.array([corner + size / 2, size])))
    return format_lines(label, shapes)


def format_polygons(label: ImageLabel, categories: Categories) -> str:
    """Format one line per object. YOLO allows one polygon, so an object's polygons are merged."""
    shapes = []
    for class_id, item in categories.iter_objects(label):
        if polygons := extract_polygons(decode_mask(item["segmentation"])):
            shapes.append((class_id, merge_polygons(polygons)))
    return format_lines(label, shapes)


def format_lines(label: ImageLabel, shapes: Iterable[tuple[int, np.ndarray]]) -> str:
    """Format a line for each class id and (n, 2) array of pixel coordinates in `shapes`."""
    size_wh = label["width"], label["height"]
    return "".join(
        f"{class_id} " + " ".join(f"{value:.6f}" for value in (points / size_wh).ravel()) + "\n"
        for class_id, points in shapes
    )
