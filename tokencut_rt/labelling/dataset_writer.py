"""The writer of a label run's output files, which are all derived from its journal."""

import errno
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.decoding.scaling import PixelRange
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.labelling import coco_files, image_copies, yolo_files
from tokencut_rt.labelling.categories import Categories
from tokencut_rt.labelling.dataset import Dataset
from tokencut_rt.labelling.journal import SUBSETS, DatasetLocation, ImageRecord, Journal, Presence
from tokencut_rt.models.cache import hash_file

log = logging.getLogger(__name__)

FORMATS = ("coco", "yolo", "yolo-seg", "instances")
INSTANCES_FILE = "instances.json"
FAILURES_FILE = "failed.jsonl"
DATA_YAML_FILE = "data.yaml"
_SUBSET_FILES = {subset: f"annotations/instances_{subset}.json" for subset in SUBSETS}
_YOLO_FORMATTERS = {"yolo": yolo_files.format_boxes, "yolo-seg": yolo_files.format_polygons}


def check_no_existing_dataset(outputs: OutputDirectory, format: str, is_video: bool) -> None:
    """Raise if `outputs` contains dataset files that a new run in `format` would mix with."""
    outputs.check_writable(_list_aggregate_files(format))
    names = [f"images/{subset}" for subset in SUBSETS if is_video or format != "instances"]
    if format in _YOLO_FORMATTERS:
        names += ["labels", DATA_YAML_FILE]
    for name in names:
        if os.path.lexists(path := outputs.path / name) and not outputs.overwrite:
            raise SettingsError(f"{path} is not from a label run; change --out or pass --overwrite")


@dataclass
class DatasetWriter:
    """Writes a run's files. An edited per-image file is preserved; an edited aggregate is an error."""

    dataset: Dataset
    format: str

    def check_edits(self) -> None:
        """Raise for an edited aggregate file, and warn of the edited files that will be preserved."""
        outputs = self.dataset.outputs
        outputs.check_writable(_list_aggregate_files(self.format))
        if conflicts := outputs.describe_conflicts(self._iter_files_to_replace()):
            log.warning("%s. These files are preserved unless you pass --overwrite", conflicts)

    def write_instances(self) -> None:
        self._write_chunks(INSTANCES_FILE, coco_files.serialise_instances(self.dataset.journal))
        self._write_chunks(FAILURES_FILE, coco_files.serialise_failures(self.dataset.journal))

    def write_images(self, pixel_range: PixelRange | None) -> Iterator[TokenCutError | None]:
        """Copy each labelled image into the dataset, and yield its error or None."""
        for image, _ in self.dataset.journal.iter_labelled():
            try:
                if image.location and not self._is_copy_current(image, image.location):
                    self._write_image(image, image.location, pixel_range)
            except TokenCutError as error:
                if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    raise
                yield error
            else:
                yield None
            self.dataset.journal.commit_periodically()
        self.dataset.journal.commit()

    def write_labels(self) -> None:
        """Write each subset's COCO file, and the YOLO files if the format has them."""
        journal, outputs = self.dataset.journal, self.dataset.outputs
        sizes = journal.count_subset_images(only_copied=True)
        for subset in filter(sizes.get, SUBSETS):
            self._write_chunks(_SUBSET_FILES[subset], coco_files.serialise_subset(journal, subset))
        if not (format_label := _YOLO_FORMATTERS.get(self.format)):
            return
        categories = Categories(journal)
        for subset in SUBSETS:
            for image, label in journal.iter_labelled(subset):
                assert image.location
                name = image.location.label_path
                if image.presence is Presence.IN_SOURCE or not outputs.is_edited(name):
                    self._write_unless_edited(name, format_label(label, categories))
        data_yaml = yolo_files.format_data_yaml(sizes["val"] > 0, categories.names)
        self._write_unless_edited(DATA_YAML_FILE, data_yaml)

    def _write_image(
        self, image: ImageRecord, location: DatasetLocation, pixel_range: PixelRange | None
    ) -> None:
        dataset, source = self.dataset, self.dataset.get_input_path(image)
        is_portable = image_copies.is_portable_image(source)
        target = location._replace(suffix=image_copies.select_suffix(source, is_portable))
        if dataset.outputs.find_conflict(target.image_path):
            return
        # Without a digest, an existing file is another image's copy, and may be its last one.
        with dataset.replace_file(target.image_path, image.digest is None) as temporary_path:
            image_copies.copy_image(source, temporary_path, is_portable, pixel_range)
            digest = hash_file(source)
        dataset.journal.record_copy(image.name, target.suffix, digest)

    def _is_copy_current(self, image: ImageRecord, location: DatasetLocation) -> bool:
        if image.presence is Presence.COPY_ONLY:
            return True
        if image.is_outdated or not location.suffix:
            return False
        try:
            copy_time = (self.dataset.outputs.path / location.image_path).stat().st_mtime_ns
            return copy_time == self.dataset.get_input_path(image).stat().st_mtime_ns
        except OSError:
            return False

    def _iter_files_to_replace(self) -> Iterator[str]:
        """Yield the files that this run replaces unless they were edited."""
        if self.format == "instances":
            return
        if self.format in _YOLO_FORMATTERS:
            yield DATA_YAML_FILE
        for image in self.dataset.journal.iter_images():
            if location := image.location:
                if not self._is_copy_current(image, location):
                    yield location.image_path
                if self.format in _YOLO_FORMATTERS:
                    yield location.label_path

    def _write_unless_edited(self, name: str, text: str) -> None:
        if not self.dataset.outputs.find_conflict(name):
            self._write_chunks(name, [text])

    def _write_chunks(self, name: str, chunks: Iterable[str]) -> None:
        with self.dataset.replace_file(name) as path, path.open("w", encoding="ascii") as file:
            file.writelines(chunks)


def find_edited_yolo_file(journal: Journal, outputs: OutputDirectory) -> str | None:
    """Return the name of an edited file that depends on the class ids, or None."""
    labels = (image.location.label_path for image in journal.iter_images() if image.location)
    return next(filter(outputs.is_edited, chain([DATA_YAML_FILE], labels)), None)


def _list_aggregate_files(format: str) -> list[str]:
    """Return the files of `format` that describe many images."""
    subset_files = () if format == "instances" else _SUBSET_FILES.values()
    return [INSTANCES_FILE, FAILURES_FILE, *subset_files]
