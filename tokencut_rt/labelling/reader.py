"""The reader of a finished label run's images and masks."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.coco_annotations import JsonObject, decode_segmentation, read_coco
from tokencut_rt.labelling.coco_files import get_file_name
from tokencut_rt.labelling.dataset_writer import INSTANCES_FILE
from tokencut_rt.labelling.description import get_source_directory
from tokencut_rt.labelling.journal import JOURNAL_FILE, open_journal
from tokencut_rt.labelling.scanning import read_stamp


@dataclass(frozen=True)
class LabelledImage:
    image: Path
    size_wh: tuple[int, int]
    """The image's size after its EXIF orientation is applied."""
    scores: np.ndarray
    """(n,): each object's confidence, or 1 if its annotation has none."""
    annotations: list[JsonObject] = field(repr=False)

    def decode_masks(self) -> np.ndarray:
        """Return the objects' masks as bool (n, H, W)."""
        size_hw = self.size_wh[1], self.size_wh[0]
        masks = [decode_segmentation(item["segmentation"], size_hw) for item in self.annotations]
        return np.array(masks, bool).reshape(-1, *size_hw)


def is_label_run(directory: Path) -> bool:
    return (directory / JOURNAL_FILE).is_file()


def read_label_run(directory: Path) -> list[LabelledImage]:
    """Read the instances.json, including any edits, that `tokencut label` wrote to `directory`.

    Each image path is the source file or, if that is gone or has changed, the run's copy.
    """
    if not (is_label_run(directory) and (json_path := directory / INSTANCES_FILE).is_file()):
        raise TokenCutError(f"{directory} is not a finished label run; run `tokencut label` again")
    with open_journal(directory, read_only=True) as journal:
        source_root = get_source_directory(journal.description) or directory
        records = {get_file_name(image): image for image in journal.iter_copied()}
    images = []
    for entry in read_coco(json_path):
        path, record = source_root / entry.file_name, records.get(entry.file_name)
        if record and record.location and read_stamp(path) != record.stamp:
            copy_path = directory / record.location.image_path
            path = copy_path if copy_path.is_file() else path
        if entry.size_wh is None:
            raise TokenCutError(f"{json_path} has no width and height for {entry.file_name}")
        objects = [
            item for item in entry.annotations if item["segmentation"] and not item["iscrowd"]
        ]
        scores = np.array([item["score"] for item in objects], np.float32)
        images.append(LabelledImage(path, entry.size_wh, scores, objects))
    if images and not any(labelled.image.is_file() for labelled in images):
        raise TokenCutError(f"the images of {directory} are no longer in {source_root}")
    return images
