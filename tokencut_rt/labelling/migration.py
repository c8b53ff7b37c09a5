"""Migration of a run with a version 1 journal, as release 0.1.0 wrote it.

That release stored no output manifest. Its files are therefore regenerated from the journal and
compared: a file that differs was edited.
"""

import logging
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import numpy as np

from tokencut_rt.errors import import_optional
from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.io.sinks.atomic import replace_atomically
from tokencut_rt.io.sinks.coco import decode_mask
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.labelling import coco_files, yolo_files
from tokencut_rt.labelling.categories import Categories
from tokencut_rt.labelling.dataset import Dataset
from tokencut_rt.labelling.dataset_writer import DATA_YAML_FILE, FAILURES_FILE, INSTANCES_FILE
from tokencut_rt.labelling.description import describe_settings
from tokencut_rt.labelling.journal import ImageLabel, Journal, is_frame_name
from tokencut_rt.runtime.settings import Settings

log = logging.getLogger(__name__)

_V1_DEFAULTS = {"size": "auto", "prior": "unionseg", "max_objects": 1, "min_confidence": 0.05}
_V1_DATA_YAML = "nc: 1\nnames: [object]\n"
_V1_MIN_CONTOUR_AREA = 16


def migrate_description(stored: JsonObject, current: JsonObject) -> JsonObject:
    """Return `stored` with its version 1 defaults updated wherever `current` uses the new defaults."""
    # Version 1 stored the requested precision, so for "auto" the actual one is unknown.
    migrated = stored | {"begun_in_precision": stored.get("precision")}
    defaults = describe_settings(Settings())
    for name, old_default in _V1_DEFAULTS.items():
        if stored.get(name) == old_default and current[name] == defaults[name]:
            migrated[name] = defaults[name]
    return migrated


def register_unedited_files(journal: Journal, outputs: OutputDirectory) -> None:
    """Add the run's unedited aggregate files to the manifest, so that they may be replaced."""
    for name, chunks in (
        (INSTANCES_FILE, coco_files.serialise_instances(journal)),
        (FAILURES_FILE, coco_files.serialise_failures(journal)),
        (DATA_YAML_FILE, [_V1_DATA_YAML]),
    ):
        if _has_content(outputs.path / name, chunks):
            outputs.register_file(name)


def copy_edited_labels(dataset: Dataset) -> None:
    """Copy edited YOLO files from the version 1 layout to their new locations, deleting nothing."""
    old_count = 0
    journal, run_directory = dataset.journal, dataset.outputs.path
    categories = Categories(journal)
    for image, label in journal.iter_labelled():
        if not (location := image.location) or is_frame_name(image.name):
            continue
        old_path = run_directory / "labels" / PurePosixPath(image.name).with_suffix(".txt")
        if old_path.is_file() and not (new_path := run_directory / location.label_path).exists():
            old_count += 1
            content = old_path.read_bytes()
            is_current = (
                old_path.stat().st_mtime_ns >= dataset.get_input_path(image).stat().st_mtime_ns
            )
            if is_current and not _is_unedited(content.decode(errors="replace"), label, categories):
                with replace_atomically(new_path) as temporary_path:
                    temporary_path.write_bytes(content)
    if old_count:
        log.warning(
            "YOLO labels are now in labels/train and labels/val, including your edits. "
            "The %d files of the previous layout in %s are no longer needed",
            old_count,
            run_directory / "labels",
        )


def _has_content(path: Path, chunks: Iterable[str]) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="ascii", errors="replace") as file:
        return all(file.read(len(chunk)) == chunk for chunk in chunks) and not file.read(1)


def _is_unedited(text: str, label: ImageLabel, categories: Categories) -> bool:
    if text == yolo_files.format_boxes(label, categories):
        return True
    shapes = ((0, _trace_v1_vertices(item)) for item in label["objects"])
    expected = yolo_files.format_lines(label, shapes)
    return _parse_vertex_sets(text) == _parse_vertex_sets(expected)


def _trace_v1_vertices(annotation: JsonObject) -> np.ndarray:
    """Return the vertices of the version 1 polygon: those of the mask's unsimplified contours."""
    cv2 = import_optional("cv2")
    mask = decode_mask(annotation["segmentation"])
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    largest, *others = sorted(contours, key=cv2.contourArea, reverse=True)
    others = [contour for contour in others if cv2.contourArea(contour) >= _V1_MIN_CONTOUR_AREA]
    return np.concatenate([largest, *others])[:, 0]


def _parse_vertex_sets(text: str) -> list[tuple[str, set[tuple[str, str]]]]:
    """Return the class and the unordered (x, y) vertices of each line of YOLO `text`."""
    rows = (line.split(" ") for line in text.splitlines())
    return [(row[0], set(zip(row[1::2], row[2::2], strict=False))) for row in rows]
