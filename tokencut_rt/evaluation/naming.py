"""The scorer of few-shot naming, on a dataset whose masks have classes.

An object of the ground truth is described through its true mask. A detected object is scored if it
overlaps one of those, whose class it should get.
"""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ImageOps
from pycocotools import mask as coco_mask

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import TokenCutError
from tokencut_rt.evaluation.datasets import ImageDataset, ImageSample
from tokencut_rt.evaluation.scoring import MIN_PROMPTED_AREA, load_as_annotated
from tokencut_rt.io.coco_annotations import JsonObject, decode_segmentation
from tokencut_rt.io.decoding.image_files import open_image
from tokencut_rt.io.mask_files import read_labels
from tokencut_rt.models.gallery_file import Example
from tokencut_rt.runtime.recognition.example_set import ExampleSet
from tokencut_rt.runtime.settings import MAX_OBJECTS
from tokencut_rt.runtime.structures.result import add_error_source

_CLASSES_PATTERN = r"^(classes|SegmentationClass)$"
_MIN_MATCH_IOU = 0.5
_MIN_QUERY_IMAGES = 2  # of a class, beyond those that supply its examples
_DRAW_COUNT = 100


class LabelledObjects(NamedTuple):
    descriptors: np.ndarray  # (n, channels)
    class_names: np.ndarray  # (n,) of the ground truth
    image_indices: np.ndarray  # (n,)

    def select_objects(self, selection: np.ndarray) -> "LabelledObjects":
        return LabelledObjects(*(array[selection] for array in self))


class NamingScorer:
    """Scores the gallery of `cut` or, with `example_count`, galleries drawn from the dataset.

    Exhaust `run()`, then call `compute_scores()`. Objects of up to 32 x 32 pixels are left out.
    """

    def __init__(self, cut: TokenCut, dataset: ImageDataset, example_count: int | None) -> None:
        self.cut, self.dataset, self.example_count = cut, dataset, example_count
        self._backbone = cut.create_gallery().backbone
        self._class_directory = _find_class_directory(dataset)
        self._true: list[LabelledObjects] = []
        self._detected: list[LabelledObjects] = []

    def run(self) -> Iterator[TokenCutError | None]:
        """Describe the objects of each image, and yield its error or None."""
        for index, sample in enumerate(self.dataset.samples):
            try:
                self._add_image(index, sample)
            except TokenCutError as error:
                yield error
            else:
                yield None

    def get_objects(self) -> tuple[LabelledObjects, LabelledObjects]:
        """Return the objects of the ground truth, and the detected objects that match them."""
        if not self._true:
            raise TokenCutError(f"{self.dataset.root} has no mask larger than 32 x 32 pixels")
        true, detected = (
            LabelledObjects(*map(np.concatenate, zip(*images, strict=True)))
            for images in (self._true, self._detected)
        )
        return true, detected

    def compute_scores(self) -> dict[str, float]:
        """Return percentages by metric name."""
        true, detected = self.get_objects()
        if self.example_count:
            return score_drawn_galleries(self._backbone, true, self.example_count, true, detected)
        assert self.cut.gallery
        return score_gallery(self.cut.gallery, true, detected)

    def _add_image(self, index: int, sample: ImageSample) -> None:
        objects = (pair for pair in self._iter_objects(sample) if pair[1].sum() > MIN_PROMPTED_AREA)
        if not (pairs := list(islice(objects, MAX_OBJECTS))):
            return
        names, masks = np.array([name for name, _ in pairs]), [mask for _, mask in pairs]
        rgb = load_as_annotated(sample, masks[0].shape[::-1], self.cut.settings)
        found = self.cut(rgb)
        prompted = self.cut(rgb, mask=masks)
        assert found.descriptors is not None
        assert prompted.descriptors is not None
        self._true.append(LabelledObjects(prompted.descriptors, names, np.full(len(names), index)))
        iou = coco_mask.iou(_encode_masks(found.masks), _encode_masks(masks), [0] * len(masks))
        iou = np.reshape(iou, (len(found), len(masks)))
        detected = LabelledObjects(
            found.descriptors, names[iou.argmax(1)], np.full(len(found), index)
        )
        self._detected.append(detected.select_objects(iou.max(1) >= _MIN_MATCH_IOU))

    def _iter_objects(self, sample: ImageSample) -> Iterator[tuple[str, np.ndarray]]:
        if sample.mask and self._class_directory:
            labels = read_labels(sample.mask)
            classes = _read_classes(self._class_directory / sample.mask.name, labels.shape)
            for label in np.setdiff1d(labels, [0]):
                values, counts = np.unique(classes[mask := labels == label], return_counts=True)
                yield str(values[counts.argmax()]), mask
        for item in filter(_is_named_mask, sample.annotations):
            assert sample.size_wh
            yield item["category"], decode_segmentation(item["segmentation"], sample.size_wh[::-1])


def score_gallery(
    gallery: ExampleSet, true: LabelledObjects, detected: LabelledObjects
) -> dict[str, float]:
    """Score a gallery whose classes are named like the dataset's."""
    if not np.isin(true.class_names, gallery.class_names).any():
        names = ", ".join(map(repr, np.unique(true.class_names).tolist()))
        raise TokenCutError(f"the gallery has none of the dataset's classes ({names:.500})")
    return _summarise_draws(
        [_classify_closed_set(gallery, true)], [_classify_open_set(gallery, detected)]
    )


def score_drawn_galleries(
    backbone: str,
    pool: LabelledObjects,
    example_count: int,
    true: LabelledObjects,
    detected: LabelledObjects,
) -> dict[str, float]:
    """Score seeded draws of `example_count` examples for each class, from distinct images of `pool`.

    The closed set has every class. For the other metrics, half of the classes form the gallery. An
    object is not scored if its image supplied an example of its class.
    """
    rows_by_image: dict[str, dict[int, list[int]]] = {}
    for row, (name, image) in enumerate(zip(*(a.tolist() for a in pool[1:]), strict=True)):
        rows_by_image.setdefault(name, {}).setdefault(image, []).append(row)
    min_images = example_count + _MIN_QUERY_IMAGES
    classes = [list(rows.values()) for rows in rows_by_image.values() if len(rows) >= min_images]
    if len(classes) < 2:
        raise TokenCutError(
            f"{example_count} examples require two classes that are in at least {min_images} "
            f"images each, got {len(classes)}"
        )
    random, closed_set, open_set = np.random.default_rng(0), [], []

    def draw_gallery(
        class_count: int, queries: LabelledObjects
    ) -> tuple[ExampleSet, LabelledObjects]:
        rows = [
            random.choice(classes[index][image])
            for index in random.permutation(len(classes))[:class_count]
            for image in random.permutation(len(classes[index]))[:example_count]
        ]
        examples = pool.select_objects(np.array(rows))
        pairs = zip(examples.class_names.tolist(), examples.descriptors, strict=True)
        gallery = ExampleSet(backbone, [Example(name, None, (), row) for name, row in pairs])
        used = set(zip(*(array.tolist() for array in examples[1:]), strict=True))
        is_unused = [pair not in used for pair in zip(*queries[1:], strict=True)]
        return gallery, queries.select_objects(np.array(is_unused, bool))

    for _ in range(_DRAW_COUNT):
        closed_set.append(_classify_closed_set(*draw_gallery(len(classes), true)))
        open_set.append(_classify_open_set(*draw_gallery(len(classes) // 2, detected)))
    return _summarise_draws(closed_set, open_set)


def _classify_closed_set(gallery: ExampleSet, objects: LabelledObjects) -> tuple[np.ndarray, ...]:
    """Return the class of each object that `gallery` knows, and whether that is its nearest."""
    known = objects.select_objects(np.isin(objects.class_names, gallery.class_names))
    classifier = gallery.get_classifier()
    assert classifier
    nearest = np.array(gallery.class_names)[classifier.find_nearest_classes(known.descriptors)]
    return known.class_names, nearest == known.class_names


def _classify_open_set(gallery: ExampleSet, objects: LabelledObjects) -> tuple[np.ndarray, ...]:
    """Return whether each object's class is in `gallery`, it gets a name, and that name is right."""
    ids = gallery.match_objects(objects.descriptors).ids
    is_right = (ids >= 0) & (np.array(gallery.class_names)[ids] == objects.class_names)
    return np.isin(objects.class_names, gallery.class_names), ids >= 0, is_right


def _summarise_draws(
    closed_set: list[tuple[np.ndarray, ...]], open_set: list[tuple[np.ndarray, ...]]
) -> dict[str, float]:
    """Pool the draws. A metric that has no object to score is left out."""
    names, is_nearest = map(np.concatenate, zip(*closed_set, strict=True))
    is_known, is_named, is_right = map(np.concatenate, zip(*open_set, strict=True))
    class_indices = np.unique(names, return_inverse=True)[1]
    samples = {
        "closed-set accuracy": np.bincount(class_indices, is_nearest) / np.bincount(class_indices),
        "right name": is_right[is_known],
        "wrong name": (is_named & ~is_right)[is_known],
        "unknown stays unnamed": ~is_named[~is_known],
    }
    return {name: 100 * float(values.mean()) for name, values in samples.items() if len(values)}


def _is_named_mask(annotation: JsonObject) -> bool:
    return bool(annotation["category"] and annotation["segmentation"] and not annotation["iscrowd"])


def _encode_masks(masks: np.ndarray | list[np.ndarray]) -> list[object]:
    return [coco_mask.encode(np.asfortranarray(mask, np.uint8)) for mask in masks]


def _find_class_directory(dataset: ImageDataset) -> Path | None:
    """Return the directory of class images, or None for COCO. Raise if `dataset` has no classes."""
    if any(_is_named_mask(item) for sample in dataset.samples for item in sample.annotations):
        return None
    if dataset.kind == "instances" and (mask_path := dataset.samples[0].mask):
        for path in sorted(mask_path.absolute().parents[1].iterdir()):
            if re.search(_CLASSES_PATTERN, path.name, re.IGNORECASE):
                return path
    raise TokenCutError(
        f"{dataset.root} has no masks with classes: expected a COCO file with categories and "
        "segmentations, or classes/ beside labels/"
    )


def _read_classes(path: Path, size_hw: tuple[int, ...]) -> np.ndarray:
    """Read (H, W) class numbers: grey values, palette indices, or colours as 0xRRGGBB."""
    try:
        with open_image(path) as image:
            pixels = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image), np.int32))
    except TokenCutError as error:
        raise add_error_source(str(path), error) from error
    if pixels.shape[:2] != size_hw:
        raise TokenCutError(f"{path} has shape {pixels.shape[:2]}, but its labels have {size_hw}")
    return pixels[:, :, :3] @ (1 << 16, 1 << 8, 1) if pixels.shape[2] >= 3 else pixels[:, :, 0]
