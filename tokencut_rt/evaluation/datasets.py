"""Readers of image datasets, in their official layouts and those that annotation tools export.

All ground truth is validated when a dataset is opened, so that errors surface before inference.
"""

import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.evaluation.ground_truth import validate_image_size, validate_masks
from tokencut_rt.io.coco_annotations import CocoImage, JsonObject, read_coco
from tokencut_rt.io.mask_files import are_masks_graded, read_labels, read_mask
from tokencut_rt.io.sources.depth_index import DepthFileIndex, list_depth_files
from tokencut_rt.io.sources.paths import IMAGE_SUFFIXES, get_natural_sort_key, list_images

# Case-insensitive patterns for the names of a dataset's subdirectories.
_MASKS_PATTERN = r"mask|ground.?truth|pixelwise|^gt$"
_LABELS_PATTERN = r"^(labels?|annotations?|instances?|SegmentationObject)$"
_IMAGES_PATTERN = r"image|^imgs?$|^rgb$|^colou?r$"
_XML_GLOB = "[!.]*.[xX][mM][lL]"
_COCO_GLOBS = "*instances*.json", "annotations/instances*.json", "*annotations*.json"


@dataclass(frozen=True)
class ImageSample:
    """An image file and its ground truth."""

    image: Path
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))  # xyxy
    size_wh: tuple[int, int] | None = None  # as the annotations state it
    mask: Path | None = None  # a binary mask or a label image
    annotations: list[JsonObject] = field(default_factory=list)  # in COCO format
    depth: Path | None = None  # with a label image, only pixels with valid depth are scored
    is_graded: bool = False  # the mask's greys are degrees of saliency, not ids


@dataclass(frozen=True)
class ImageDataset:
    kind: str  # "voc", "coco", "saliency" or "instances"
    root: Path
    samples: list[ImageSample]


def open_dataset(
    root: Path,
    annotations: Path | None = None,
    masks: Path | None = None,
    image_list: Path | None = None,
    labels: Path | None = None,
) -> ImageDataset:
    """Open and validate a dataset. Without `annotations`, `masks` or `labels`, detect its layout.

    Args:
        root: The directory of the dataset, or of its images.
        annotations: A COCO instances file.
        masks: A directory of binary masks, named like the images.
        image_list: A text file that names the images to evaluate, one per line.
        labels: A directory of label images, named like the images.
    """
    for directory in filter(None, (root, masks, labels)):
        if not directory.is_dir():
            raise TokenCutError(f"{directory} is not a directory")
    names = read_name_list(image_list) if image_list else None
    if masks:
        return _open_mask_dataset("saliency", root, root, masks, names)
    if labels:
        return _open_mask_dataset("instances", root, root, labels, names)
    if annotations:
        return _open_coco(root, annotations, names)

    if paths := _filter_xml_directories(
        *root.glob("Annotations/"), *root.glob("VOC*/Annotations/")
    ):
        xml_directory = _get_only_path(paths, "pass the directory of one year")
        return _open_voc(xml_directory.parent, xml_directory, names)
    for pattern in _COCO_GLOBS:
        if paths := [path for path in root.glob(pattern) if not path.name.startswith(".")]:
            return _open_coco(root, _get_only_path(paths, "select one with --annotations"), names)

    children = [path for path in root.glob("[!.]*") if path.is_dir()]
    if paths := _filter_xml_directories(root, *children):
        return _open_voc(root, _get_only_path(paths, "pass one of them"), names)
    for kind, pattern, option in (
        ("saliency", _MASKS_PATTERN, "--masks"),
        ("instances", _LABELS_PATTERN, "--labels"),
    ):
        mask_paths = list(filter(list_images, _filter_by_name(children, pattern)))
        image_paths = list(set(_filter_by_name(children, _IMAGES_PATTERN)) - set(mask_paths))
        if mask_paths and image_paths:
            hint = f"pass the image directory and {option}"
            images, masks = _get_only_path(image_paths, hint), _get_only_path(mask_paths, hint)
            return _open_mask_dataset(kind, root, images, masks, names)
    if splits := [path.parent for path in root.glob("*/_annotations.coco.json")]:
        return open_dataset(_get_only_path(splits, "pass one of them"), image_list=image_list)
    raise TokenCutError(
        f"{root} has no known layout: expected VOC XML files, a COCO JSON file (or --annotations), "
        "images/ and masks/ (or --masks), rgb/ and labels/ (or --labels), or a video dataset"
    )


def read_name_list(path: Path) -> list[str]:
    """Read one image or sequence per line. Return unique names, without directory or image suffix."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise TokenCutError(f"{path}: {error.strerror}") from error
    except UnicodeError as error:
        raise TokenCutError(f"{path} is not UTF-8 text; save it with that encoding") from error
    entries = (line.strip().strip('"') for line in lines)
    names = (_get_sample_name(entry) for entry in entries if entry and not entry.startswith("#"))
    return list(dict.fromkeys(names))


def select_names(available: Collection[str], requested: list[str] | None, path: Path) -> list[str]:
    """Return the `requested` names, or all if it is None. Each must be `available` at `path`."""
    names = sorted(available, key=get_natural_sort_key) if requested is None else requested
    if missing := [name for name in names if name not in available]:
        raise TokenCutError(f"{path} has no entry for {missing[0]!r} ({len(missing)} are missing)")
    if not names:
        raise TokenCutError(f"{path} has no image to evaluate")
    return names


def _get_sample_name(file_name: str) -> str:
    path = Path(file_name.replace("\\", "/"))
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name


def _get_only_path(paths: list[Path], hint: str) -> Path:
    if len(paths) > 1:
        raise TokenCutError(
            f"expected one path, found {', '.join(sorted(map(str, paths)))}; {hint}"
        )
    return paths[0]


def _filter_xml_directories(*directories: Path) -> list[Path]:
    return [directory for directory in directories if any(directory.glob(_XML_GLOB))]


def _filter_by_name(paths: list[Path], pattern: str) -> list[Path]:
    return [path for path in paths if re.search(pattern, path.name, re.IGNORECASE)]


def _index_by_name(paths: Iterable[Path], root: Path | None = None) -> dict[str, Path]:
    """Key `paths` by stem, or by suffix-less path relative to `root`. On a collision a JPEG wins."""
    paths = sorted(paths, key=lambda path: path.suffix.lower().startswith(".jp"))
    return {str(p.relative_to(root).with_suffix("")) if root else p.stem: p for p in paths}


def _open_mask_dataset(
    kind: str, root: Path, image_root: Path, mask_root: Path, names: list[str] | None
) -> ImageDataset:
    """Open a dataset whose ground truth is a mask or a label image named like each image."""
    paths = list_images(image_root)
    if image_root.resolve() in mask_root.resolve().parents:
        paths = [path for path in paths if mask_root.resolve() not in path.resolve().parents]
    images = _index_by_name(paths, image_root)
    masks = _index_by_name(sorted(set(list_images(mask_root)) - set(images.values())), mask_root)
    names = select_names(masks, select_names(images, names, image_root), mask_root)
    pairs = [(images[name], masks[name]) for name in names]
    validate_masks(pairs, read_mask if kind == "saliency" else read_labels, mask_root)
    is_graded = kind == "saliency" and are_masks_graded(masks.values())
    samples = [ImageSample(image, mask=mask, is_graded=is_graded) for image, mask in pairs]
    if kind == "instances" and (depth_root := mask_root.absolute().parent / "depth").is_dir():
        find_depth = DepthFileIndex(list_depth_files(depth_root), depth_root).find_depth_file
        samples = [replace(sample, depth=find_depth(sample.image)) for sample in samples]
    return ImageDataset(kind, root, samples)


def _open_voc(root: Path, xml_directory: Path, names: list[str] | None) -> ImageDataset:
    """Open the VOC layout, or LabelImg's, whose XML files may be in the image directory."""
    if names is None and (paper_split := root / "ImageSets/Main/trainval.txt").is_file():
        names = read_name_list(paper_split)
    images: dict[str, Path] = {}
    for image_directory in (root / "JPEGImages", xml_directory, root / "images", root):
        if image_directory.is_dir() and (images := _index_by_name(list_images(image_directory))):
            break
    xml_paths = {path.stem: path for path in xml_directory.glob(_XML_GLOB)}
    names = select_names(images, select_names(xml_paths, names, xml_directory), image_directory)
    samples = [_read_voc_sample(images[name], xml_paths[name]) for name in names]
    return _create_box_dataset("voc", root, samples)


def _read_voc_sample(image: Path, xml_path: Path) -> ImageSample:
    try:
        tree = ElementTree.parse(xml_path).getroot()
        boxes = [
            [_parse_number(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
            for box in tree.findall("object/bndbox")
        ]
        width, height = (
            int(_parse_number(tree, tag, "0")) for tag in ("size/width", "size/height")
        )
    except (OSError, ValueError, LookupError, ElementTree.ParseError) as error:
        raise TokenCutError(f"{xml_path} is not a VOC annotation: {error}") from error
    corners = np.sort(np.reshape(boxes, (-1, 2, 2)), axis=1)  # tools save corners in either order
    zero_based = corners.reshape(-1, 4) - (1, 1, 0, 0)
    if not (width and height):
        return ImageSample(image, zero_based)
    validate_image_size(image, (width, height), xml_path)
    return ImageSample(image, zero_based, (width, height))


def _parse_number(element: ElementTree.Element, tag: str, default: str = "") -> float:
    text = (element.findtext(tag) or "").strip() or default
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError(f"<{tag}> must be a finite number, got {text!r}")


def _open_coco(root: Path, json_path: Path, names: list[str] | None) -> ImageDataset:
    entries = read_coco(json_path)
    if names is not None:
        by_name = {entry.id: entry for entry in entries}
        by_name |= {_get_sample_name(entry.file_name): entry for entry in entries}
        selected = (by_name[name] for name in select_names(by_name, names, json_path))
        entries = list({entry.id: entry for entry in selected}.values())
    images = _find_coco_image_directory(root, json_path, [entry.file_name for entry in entries])
    samples = [_create_coco_sample(images / entry.file_name, entry, json_path) for entry in entries]
    return _create_box_dataset("coco", root, samples)


def _create_coco_sample(image: Path, entry: CocoImage, json_path: Path) -> ImageSample:
    if entry.size_wh:
        validate_image_size(image, entry.size_wh, json_path)
    boxes = np.reshape([item["bbox"] for item in entry.annotations if not item["iscrowd"]], (-1, 4))
    boxes[:, 2:] += boxes[:, :2]
    return ImageSample(image, boxes, entry.size_wh, annotations=entry.annotations)


def _find_coco_image_directory(root: Path, json_path: Path, file_names: list[str]) -> Path:
    split = json_path.stem.removeprefix("instances_")
    for directory in (root / split, root / "images" / split, root / "images", root):
        if not file_names or any((directory / name).is_file() for name in file_names[:20]):
            return directory
    raise TokenCutError(f"cannot find {file_names[0]} in {root}, or in its images/ or {split}/")


def _create_box_dataset(kind: str, root: Path, samples: list[ImageSample]) -> ImageDataset:
    if not any(len(sample.boxes) for sample in samples):
        raise TokenCutError(f"the annotations of {root} contain no bounding box")
    return ImageDataset(kind, root, samples)
