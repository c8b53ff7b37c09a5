"""The files of a label run, and the rule that none is lost which the run cannot write again.

Such a file is the copy of an image whose source is gone, or a file that a user edited. If it must
leave the dataset, it is moved to the archive directory.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from tokencut_rt.io.sinks.outputs import OutputDirectory, normalise_name
from tokencut_rt.labelling.image_copies import COPY_SUFFIXES
from tokencut_rt.labelling.journal import SUBSETS, DatasetLocation, ImageRecord, Journal, Presence
from tokencut_rt.models.cache import hash_file

log = logging.getLogger(__name__)

ARCHIVE_DIRECTORY = "superseded"
_MAX_STEM_BYTES = 200  # of the 255 that file systems allow


@dataclass
class Dataset:
    """A run's journal and output directory. `source_root` is None if the run has only videos."""

    journal: Journal
    outputs: OutputDirectory
    source_root: Path | None
    _has_archived: bool = False

    def get_input_path(self, image: ImageRecord) -> Path:
        """Return the file from which the present `image` is read: its source, or else its copy."""
        if image.presence is Presence.COPY_ONLY and image.location:
            return self.outputs.path / image.location.image_path
        assert self.source_root
        return self.source_root / image.name

    def assign_location(self, name: str, file_name: str, subset: str) -> DatasetLocation:
        """Give image `name` a unique stem, from `file_name`. Datumaro requires flat directories."""
        stem_bytes = str(PurePosixPath(file_name).with_suffix("")).encode("utf-8", "replace")
        base_stem = stem_bytes[-_MAX_STEM_BYTES:].decode("utf-8", "ignore")
        base_stem = re.sub(r'^\.|[/\\:*?"<>|\x00-\x1f]', "_", base_stem)
        stems = (f"{base_stem}_{number}" if number > 1 else base_stem for number in count(1))
        return next(
            location
            for location in (DatasetLocation(subset, stem) for stem in stems)
            if not self._has_foreign_file(location.stem)
            and self.journal.try_assign(name, location, normalise_name(location.stem))
        )

    def has_copy(self, location: DatasetLocation) -> bool:
        return os.path.isfile(os.path.join(self.outputs.path, location.image_path))

    def is_corrected(self, location: DatasetLocation) -> bool:
        """Return whether a user edited the copy or the YOLO label at `location`."""
        return any(map(self.outputs.is_edited, (location.label_path, location.image_path)))

    def remove_unless_corrected(self, image: ImageRecord) -> bool:
        """Remove `image`, whose source must still exist, and return whether it was removed."""
        if not image.location or self.is_corrected(image.location):
            return False
        self.outputs.remove_file(image.location.image_path)
        self.journal.record_copy(image.name, None, None)
        self.journal.set_presence(image.name, Presence.ABSENT)
        return True

    def move_image(self, name: str, location: DatasetLocation, subset: str) -> None:
        """Move the label and the copy of image `name` to `subset`, unless they are already there."""
        target = location._replace(subset=subset)
        for old, new in (
            (location.image_path, target.image_path),
            (location.label_path, target.label_path),
        ):
            if os.path.lexists(self.outputs.path / old):
                if os.path.lexists(self.outputs.path / new):
                    self.archive_file(new)
                self.outputs.move_file(old, new)
            elif self.outputs.is_recorded(old):  # moved by a user, or by a run that was killed
                self.outputs.copy_record(old, new)
                self.outputs.remove_file(old)
        self.journal.set_subset(name, subset)

    @contextmanager
    def replace_file(self, name: str, is_irreplaceable: bool = False) -> Iterator[Path]:
        """Yield a temporary path for the file `name`, as `OutputDirectory.write_atomically` does.

        An existing file with other content is archived if it was edited, or if `is_irreplaceable`.
        """
        outputs, path = self.outputs, self.outputs.path / name
        with outputs.write_atomically(name) as temporary_path:
            yield temporary_path
            if is_irreplaceable or (outputs.overwrite and outputs.is_edited(name)):
                is_different = path.is_file() and hash_file(path) != hash_file(temporary_path)
                if is_different and not outputs.find_conflict(name):
                    self.archive_file(name)

    def archive_file(self, name: str) -> None:
        path = PurePosixPath(ARCHIVE_DIRECTORY, name)
        names = (
            str(path.with_stem(f"{path.stem}_{number}") if number > 1 else path)
            for number in count(1)
        )
        self.outputs.move_file(
            name, next(new for new in names if not os.path.lexists(self.outputs.path / new))
        )
        if not self._has_archived:
            log.warning(
                "replaced images and edits are kept in %s", self.outputs.path / path.parts[0]
            )
        self._has_archived = True

    def remove_stale_files(self) -> None:
        """Delete the unedited label files that this run did not write, and archive unlisted images."""
        for image in self.journal.iter_images():
            if image.location:
                self.outputs.mark_current(image.location.image_path)
        for name in self.outputs.list_stale_files():
            if name.startswith("images/") and self.outputs.is_managed(name):
                self.archive_file(name)
            elif not name.startswith(f"{ARCHIVE_DIRECTORY}/"):
                self.outputs.remove_file(name)

    def _has_foreign_file(self, stem: str) -> bool:
        """Return whether a user added an image with `stem` to the dataset."""
        names = (f"images/{s}/{stem}{suffix}" for s in SUBSETS for suffix in COPY_SUFFIXES)
        return any(
            os.path.lexists(os.path.join(self.outputs.path, name))
            and not self.outputs.is_recorded(name)
            for name in names
        )
