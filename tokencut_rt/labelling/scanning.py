"""Scanning of a source directory, and matching of its files with the dataset's images."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.image_files import decode_image
from tokencut_rt.io.output_manifest import filter_generated_images
from tokencut_rt.io.sources.frame_range import ALL_FRAMES, FrameRange
from tokencut_rt.io.sources.locations import Source, SourceKind
from tokencut_rt.io.sources.paths import get_glob_root, walk_images
from tokencut_rt.io.sources.resolve import find_image_files
from tokencut_rt.labelling.dataset import Dataset
from tokencut_rt.labelling.image_copies import break_hard_link
from tokencut_rt.labelling.journal import (
    SUBSETS,
    DatasetLocation,
    ImageRecord,
    Journal,
    Presence,
    is_frame_name,
)
from tokencut_rt.models.cache import hash_file

log = logging.getLogger(__name__)


def get_source_root(source: Source) -> Path:
    """Return the directory that image names are relative to. `source` is a directory or a glob."""
    return get_glob_root(source.location) if source.kind is SourceKind.GLOB else source.path


def scan_images(source: Source, frame_range: FrameRange) -> Iterator[tuple[str, str]]:
    """Yield the name and the stamp of each image whose index in natural order is in `frame_range`.

    If all images are selected, a directory is traversed lazily.
    """
    root = get_source_root(source)
    paths: Iterable[Path] = filter_generated_images(walk_images(root), root)
    if source.kind is SourceKind.GLOB or frame_range != ALL_FRAMES:
        paths = find_image_files(source)[frame_range.start : frame_range.stop : frame_range.stride]
    return ((path.relative_to(root).as_posix(), read_stamp(path)) for path in paths)


def read_stamp(path: Path) -> str:
    """Return the size and the mtime of the file at `path`, or "" if it is inaccessible."""
    try:
        status = path.stat()
    except OSError:
        return ""  # the error is reported when the image is read
    return f"{status.st_size} {status.st_mtime_ns}"


def update_copy_records(dataset: Dataset) -> None:
    """Record the copies that a user moved to the other subset or deleted, and migrate 0.2.0's."""
    for image in dataset.journal.iter_copied():
        assert image.location
        moved = (image.location._replace(subset=subset) for subset in SUBSETS)
        location = next(filter(dataset.has_copy, (image.location, *moved)), None)
        if location is None:
            dataset.journal.record_copy(image.name, None, None)
            if image.presence is Presence.COPY_ONLY:
                dataset.journal.set_presence(image.name, Presence.ABSENT)
            continue
        if location != image.location:
            dataset.move_image(image.name, image.location, location.subset)
        if image.digest is None and not is_frame_name(image.name):
            _migrate_copy(dataset, image, location)
        dataset.journal.commit_periodically()


def synchronise_images(
    dataset: Dataset, source: Source, frame_range: FrameRange, previous_root: Path | None
) -> None:
    """Update the dataset's images from a scan of `source`, whose files are matched by content.

    An image whose source was renamed keeps its label and location. One whose source is gone stays in
    the dataset. One whose source now has other content stays under a new name if it was corrected or
    its source was gone before; otherwise the new content takes its location.
    """
    journal = dataset.journal
    is_video = source.kind is SourceKind.VIDEO
    journal.record_scan(_rescan_images(dataset) if is_video else scan_images(source, frame_range))
    replaced_names = _detach_replaced_images(dataset)
    _match_renamed_images(dataset)
    gone_count = 0
    for image in journal.iter_unscanned():
        if image.presence is not Presence.COPY_ONLY:
            if _is_superseded(dataset, image, replaced_names.get(image.name)):
                journal.rename_image(image.name, replaced_names[image.name])
                journal.record_copy(replaced_names[image.name], None, None)
                continue
            if _has_source(image, previous_root) and dataset.remove_unless_corrected(image):
                continue  # it is no longer selected
            gone_count += 1
        journal.set_presence(image.name, Presence.COPY_ONLY)
    journal.apply_scan()
    if gone_count:
        log.warning(
            "%d images are no longer in the source, and stay in the dataset. To remove one, delete "
            "its copy in %s and run the command again",
            gone_count,
            dataset.outputs.path / "images",
        )


def _rescan_images(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """Yield the name and the stamp of each image of the previous scan that still exists."""
    for image in dataset.journal.iter_images():
        path = dataset.get_input_path(image)
        if image.presence is Presence.IN_SOURCE and os.path.lexists(path):
            yield image.name, read_stamp(path)


def _migrate_copy(dataset: Dataset, image: ImageRecord, location: DatasetLocation) -> None:
    """Make a copy from release 0.2.0 independent of its source, and record the source's digest."""
    assert dataset.source_root
    path, source = dataset.outputs.path / location.image_path, dataset.source_root / image.name
    with suppress(OSError):
        if source.samefile(path):  # an edit of the source also changed the link
            dataset.outputs.register_file(location.image_path)
    break_hard_link(path)
    digest = read_stamp(source) == image.stamp and _try_hash_file(source)
    dataset.journal.record_copy(image.name, location.suffix, digest or hash_file(path))


def _detach_replaced_images(dataset: Dataset) -> dict[str, str]:
    """Rename each copied image whose source has other content. Return the old names by the new."""
    journal, old_names = dataset.journal, {}
    for image in journal.iter_copied():
        if image.scanned_stamp not in (None, "", image.stamp) and _has_new_content(dataset, image):
            new_name = _create_unused_name(journal, image.name)
            journal.rename_image(image.name, new_name)
            old_names[new_name] = image.name
    return old_names


def _has_new_content(dataset: Dataset, image: ImageRecord) -> bool:
    """Return whether the source of `image` changed in more than its metadata since it was copied."""
    assert dataset.source_root
    assert image.location
    source = dataset.source_root / image.name
    if _try_hash_file(source) == image.digest:
        return False
    try:
        copy_path = dataset.outputs.path / image.location.image_path
        return not np.array_equal(decode_image(source), decode_image(copy_path))
    except TokenCutError:
        return True


def _match_renamed_images(dataset: Dataset) -> None:
    journal = dataset.journal
    if dataset.source_root and any(image.digest for image in journal.iter_unscanned()):
        for image in journal.iter_new():
            digest = _try_hash_file(dataset.source_root / image.name)
            if digest and (original := next(journal.iter_unscanned(digest), None)):
                journal.rename_image(original.name, image.name)


def _is_superseded(dataset: Dataset, image: ImageRecord, old_name: str | None) -> bool:
    """Return whether the image that is now called `old_name` is to take the location of `image`."""
    successor = dataset.journal.get_image(old_name) if old_name else None
    if not (successor and image.location) or successor.location:
        return False
    return not dataset.is_corrected(image.location)


def _has_source(image: ImageRecord, root: Path | None) -> bool:
    return root is not None and read_stamp(root / image.name) == image.stamp


def _create_unused_name(journal: Journal, name: str) -> str:
    path = PurePosixPath(name)
    names = (str(path.with_stem(f"{path.stem}~{number}")) for number in count(1))
    return next(new_name for new_name in names if not journal.get_image(new_name))


def _try_hash_file(path: Path) -> str | None:
    try:
        return hash_file(path)
    except OSError:
        return None  # the error is reported when the image is read
