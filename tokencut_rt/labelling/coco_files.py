"""COCO JSON, streamed from a journal in chunks."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import PurePosixPath

from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.io.sinks.coco import decode_mask
from tokencut_rt.labelling.categories import DEFAULT_CLASS_NAME, Categories
from tokencut_rt.labelling.journal import ImageLabel, ImageRecord, Journal, is_frame_name
from tokencut_rt.labelling.polygons import extract_polygons


def serialise_instances(journal: Journal) -> Iterator[str]:
    """Serialise all images under their source paths, with exact RLE masks."""

    def iter_labels() -> Iterator[tuple[str, ImageLabel]]:
        return ((get_file_name(image), label) for image, label in journal.iter_labelled())

    return _serialise_coco(journal, iter_labels, dict)


def serialise_subset(journal: Journal, subset: str) -> Iterator[str]:
    """Serialise the images of `subset` under their dataset file names, with editable polygons."""

    def iter_labels() -> Iterator[tuple[str, ImageLabel]]:
        for image, label in journal.iter_labelled(subset):
            assert image.location
            yield PurePosixPath(image.location.image_path).name, label

    return _serialise_coco(journal, iter_labels, _convert_to_polygons)


def serialise_failures(journal: Journal) -> Iterator[str]:
    """Yield a JSON line for each image that has no label."""
    for image in journal.iter_unlabelled():
        yield json.dumps({"file_name": get_file_name(image), "error": image.error}) + "\n"


def get_file_name(image: ImageRecord) -> str:
    """Return the path of `image` in the source directory or, for a video frame, in the dataset."""
    return image.location.image_path if image.location and is_frame_name(image.name) else image.name


def _convert_to_polygons(annotation: JsonObject) -> JsonObject:
    polygons = extract_polygons(decode_mask(annotation["segmentation"]))
    return annotation | {"segmentation": [polygon.ravel().tolist() for polygon in polygons]}


def _serialise_coco(
    journal: Journal,
    iter_labels: Callable[[], Iterable[tuple[str, ImageLabel]]],
    convert: Callable[[JsonObject], JsonObject],
) -> Iterator[str]:
    """Yield a COCO file. Ids follow name order, so they do not depend on the order of labelling."""
    info, description = {"description": "Model-labelled by tokencut-rt"}, journal.description
    if journal.stored_version != 1 and "begun_in_precision" not in description:
        info["precision"] = description["precision"]
    images = (
        {"id": image_id, "file_name": name, "width": label["width"], "height": label["height"]}
        for image_id, (name, label) in enumerate(iter_labels(), 1)
    )
    ids, categories = count(1), Categories(journal)
    entries = [
        {"id": category_id, "name": name, "supercategory": DEFAULT_CLASS_NAME}
        for category_id, name in enumerate(categories.names, 1)
    ]
    annotations = (
        {"id": next(ids), "image_id": image_id, "category_id": class_id + 1, "iscrowd": 0}
        | convert(item)
        for image_id, (_, label) in enumerate(iter_labels(), 1)
        for class_id, item in categories.iter_objects(label)
    )
    yield json.dumps({"info": info, "licenses": [], "categories": entries})[:-1]
    yield from _serialise_list("images", images)
    yield from _serialise_list("annotations", annotations)
    yield "}\n"


def _serialise_list(key: str, items: Iterator[JsonObject]) -> Iterator[str]:
    yield f',\n"{key}": ['
    for index, item in enumerate(items):
        yield (",\n" if index else "\n") + json.dumps(item)
    yield "\n]"
