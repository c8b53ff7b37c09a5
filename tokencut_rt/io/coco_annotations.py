"""Parser and validator for COCO instances files.

pycocotools does not validate its input: a null in a polygon or a wrong run length makes it allocate
gigabytes or crash. Every annotation is therefore validated here, and an error names the invalid
one.
"""

import json
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.structures.geometry import MAX_PIXELS

log = logging.getLogger(__name__)
_MAX_COORDINATE_FACTOR = 10  # times the longer image side; a larger polygon coordinate is corrupt
JsonObject = dict[str, Any]
Segmentation = list[list[float]] | JsonObject  # polygons, or a run-length encoding (RLE)


@dataclass(frozen=True)
class CocoImage:
    """An image entry of a COCO file, with its validated annotations."""

    id: str
    file_name: str
    size_wh: tuple[int, int] | None
    annotations: list[JsonObject] = field(default_factory=list)
    """Each has a float `bbox`, `area`, `iscrowd`, `score`, and a `segmentation` and a
    `category` name, which may be None."""


def read_coco(path: Path) -> list[CocoImage]:
    """Read and validate the COCO instances file at `path`, and return its images."""
    context = "the file"
    try:
        coco = json.loads(path.read_bytes())
        if not isinstance(coco, dict):
            raise ValueError(f"expected a JSON object with images, got {type(coco).__name__}")
        images: dict[str, CocoImage] = {}
        entries, annotations = coco["images"], coco["annotations"]
        for index, entry in enumerate(entries):
            context = f"image {_get_entry_label(entry, index)}"
            image = _parse_image(entry)
            if images.setdefault(image.id, image) != image:
                raise ValueError("duplicate image id")
        orphan_count, categories = 0, _parse_categories(coco.get("categories"))
        for index, entry in enumerate(annotations):
            context = f"annotation {_get_entry_label(entry, index)}"
            if parent := images.get(_normalise_id(entry["image_id"])):
                category = {"category": categories.get(_normalise_id(entry.get("category_id")))}
                parent.annotations.append(_parse_annotation(entry, parent.size_wh) | category)
            else:
                orphan_count += 1
    except OSError as error:
        raise TokenCutError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        if context == "the file":
            raise TokenCutError(f"{path} is not a COCO instances file: {reason}") from error
        raise TokenCutError(f"{path}: {context}: {reason}") from error
    if orphan_count:
        log.warning("%s: %d annotations have an unknown image_id", path, orphan_count)
    return list(images.values())


def to_compressed_rle(segmentation: Segmentation, size_hw: tuple[int, int]) -> JsonObject:
    """Convert a validated `segmentation` of an image of `size_hw` to compressed RLE."""
    if isinstance(segmentation, list):
        return coco_mask.merge(coco_mask.frPyObjects(segmentation, *size_hw))
    if isinstance(segmentation["counts"], list):
        return coco_mask.frPyObjects(segmentation, *size_hw)
    return segmentation


def decode_segmentation(segmentation: Segmentation, size_hw: tuple[int, int]) -> np.ndarray:
    """Rasterise a validated `segmentation` to a bool mask of shape `size_hw`."""
    return np.ascontiguousarray(coco_mask.decode(to_compressed_rle(segmentation, size_hw)), bool)


def _get_entry_label(entry: object, index: int) -> str:
    if isinstance(entry, dict) and "id" in entry:
        return _normalise_id(entry["id"])
    return f"number {index + 1}"


def _normalise_id(value: object) -> str:
    """Convert an id to a string. Spreadsheet exports write 7 as 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parse_number(value: Any, field_name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{field_name} must be numeric, got {json.dumps(value)[:40]}")


def _parse_categories(entries: object) -> dict[str, str]:
    """Return names by id. Malformed entries are skipped, because most readers need no category."""
    return {
        _normalise_id(entry.get("id")): str(entry["name"])
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and entry.get("name") is not None
    }


def _parse_image(entry: JsonObject) -> CocoImage:
    width, height = (int(_parse_number(entry.get(side) or 0, side)) for side in ("width", "height"))
    if min(width, height) < 0 or width * height > MAX_PIXELS:
        raise ValueError(f"size must be 0 to {MAX_PIXELS} pixels, got {width} x {height}")
    size_wh = (width, height) if width and height else None
    return CocoImage(_normalise_id(entry["id"]), entry["file_name"].replace("\\", "/"), size_wh)


def _parse_annotation(entry: JsonObject, size_wh: tuple[int, int] | None) -> JsonObject:
    segmentation = _parse_segmentation(entry.get("segmentation"), size_wh) if size_wh else None
    if entry.get("bbox"):
        box = [_parse_number(value, "bbox") for value in entry["bbox"]]
    elif segmentation and size_wh:
        box = coco_mask.toBbox(to_compressed_rle(segmentation, size_wh[::-1])).tolist()
    else:
        raise ValueError("expected a bbox or a segmentation, got neither")
    if len(box) != 4:
        raise ValueError(f"bbox must have 4 values, got {len(box)}")
    left, top, width, height = box
    # Some tools save a negative size for a box that was drawn upwards or to the left.
    box = [min(left, left + width), min(top, top + height), abs(width), abs(height)]
    is_crowd = entry.get("iscrowd") or 0
    is_crowd = {"true": 1, "false": 0}.get(str(is_crowd).lower(), is_crowd)
    return {
        "bbox": box,
        "area": _parse_number(entry.get("area") or box[2] * box[3], "area"),
        "iscrowd": int(_parse_number(is_crowd, "iscrowd") != 0),
        "score": _parse_number(1 if entry.get("score") is None else entry["score"], "score"),
        "segmentation": segmentation,
    }


def _parse_segmentation(value: object, size_wh: tuple[int, int]) -> Segmentation | None:
    """Return the polygons with at least three points, or the RLE, or None if there is neither."""
    if not value:
        return None
    if isinstance(value, dict):
        return _parse_rle(value, size_wh)
    if not isinstance(value, list):
        raise ValueError(f"segmentation must be polygons or an RLE, got {type(value).__name__}")
    if not isinstance(value[0], list):  # a single polygon, without the outer list
        value = [value]
    polygons = [_parse_polygon(polygon, size_wh) for polygon in value if polygon]
    return [polygon for polygon in polygons if len(polygon) >= 6] or None


def _parse_polygon(values: list[Any], size_wh: tuple[int, int]) -> list[float]:
    if isinstance(values[0], list):  # as (x, y) pairs
        values = [value for point in values for value in point]
    numbers = [_parse_number(value, "polygon") for value in values]
    if len(numbers) % 2:
        raise ValueError(f"polygon must consist of (x, y) pairs, got {len(numbers)} values")
    if numbers and (largest := max(map(abs, numbers))) > _MAX_COORDINATE_FACTOR * max(size_wh):
        raise ValueError(f"polygon coordinate {largest:g} is far outside the {size_wh} image")
    return numbers


def _parse_rle(value: JsonObject, size_wh: tuple[int, int]) -> JsonObject:
    size = [int(_parse_number(side, "RLE size")) for side in value["size"]]
    if size != (expected := [size_wh[1], size_wh[0]]):
        raise ValueError(f"RLE size must equal the image's {expected}, got {size}")
    counts = value["counts"]
    if isinstance(counts, str):
        runs = _decompress_counts(counts)
    else:
        runs = counts = [int(_parse_number(count, "RLE counts")) for count in counts]
    if min(runs, default=0) < 0 or sum(runs) != size[0] * size[1]:
        raise ValueError(f"RLE counts must be non-negative and sum to {size[0] * size[1]}")
    return {"size": size, "counts": counts}


def _decompress_counts(text: str) -> list[int]:
    """Decode the run lengths of a compressed COCO RLE string.

    Each is a signed integer in 5-bit groups, least significant first, with a sixth continuation
    bit. From the fourth on, the integer is the difference from the run two positions earlier.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text:
        group = ord(character) - 48
        if not 0 <= group < 64 or shift > 30:
            raise ValueError(f"RLE counts are corrupt at character {character!r}")
        value |= (group & 31) << shift
        shift += 5
        if not group & 32:
            if group & 16:
                value -= 1 << shift
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = shift = 0
    if shift:
        raise ValueError("RLE counts are truncated")
    return runs
