"""A label run: validate the outputs, label the remaining images, and write the dataset."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.io.decoding.scaling import PixelRange
from tokencut_rt.io.samples import ProgressCallback
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.io.sources.frame_range import ALL_FRAMES, FrameRange
from tokencut_rt.io.sources.locations import Source, SourceKind, classify_source
from tokencut_rt.io.sources.resolve import resolve_source
from tokencut_rt.labelling import migration, ray_backend, scanning
from tokencut_rt.labelling.cluster_sheets import write_cluster_sheets
from tokencut_rt.labelling.clustering import MAX_CLUSTERS, fit_clusters
from tokencut_rt.labelling.dataset import ARCHIVE_DIRECTORY, Dataset
from tokencut_rt.labelling.dataset_writer import (
    FORMATS,
    DatasetWriter,
    check_no_existing_dataset,
    find_edited_yolo_file,
)
from tokencut_rt.labelling.description import describe_run, get_source_directory, list_differences
from tokencut_rt.labelling.journal import JOURNAL_FILE, SUBSETS, Journal, JournalEntry, open_journal
from tokencut_rt.labelling.split import split_dataset
from tokencut_rt.labelling.video_frames import FrameExtractor
from tokencut_rt.labelling.worker import label_images
from tokencut_rt.runtime.settings import Settings, validate_setting

log = logging.getLogger(__name__)

_DEFAULT_LAYOUT = {"format": "coco", "val": 0.1, "clusters": 0}


@dataclass(frozen=True)
class LabelSummary:
    labelled_count: int
    unreadable_count: int
    other_error_count: int
    """The number of images that could not be copied, plus 1 for a damaged video."""


def create_dataset(
    source: str | Path,
    output_directory: Path,
    keywords: dict[str, Any],
    *,
    frame_range: FrameRange = ALL_FRAMES,
    format: str | None = None,
    val_fraction: float | None = None,
    cluster_count: int | None = None,
    ray_address: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = lambda items, count, description: items,
    on_error: Callable[[object], None] = log.error,
) -> LabelSummary:
    """Label images and write them as a dataset, or resume the run in `output_directory`.

    Args:
        source: A directory tree of images, a glob, or a video file.
        output_directory: The directory of the journal and the dataset.
        keywords: The keyword arguments of `TokenCut`.
        frame_range: The frames of a video or, in natural order, the images to label.
        format: One of FORMATS. The default is the run's previous format, or "coco".
        val_fraction: The fraction of images in the validation subset. The default is the run's
            previous fraction, or 0.1.
        cluster_count: The number of classes into which the unnamed objects are grouped. It implies
            the detector. The default is the run's previous number, or 0 for no grouping.
        ray_address: A Ray cluster's address, "auto" or "local". None labels in this process.
        overwrite: Whether to replace edited files, and to restart a run that has other settings.
        progress: A callback that wraps each stage's iteration, to report progress.
        on_error: Called with the error of each image that cannot be read or copied.

    Returns:
        The numbers of labelled and of failed images.
    """
    validate_setting("format", format, format in (None, *FORMATS), f"one of {', '.join(FORMATS)}")
    validate_setting("val", val_fraction, 0 <= (val_fraction or 0) < 1, "a fraction in [0, 1)")
    is_valid = 0 <= (cluster_count or 0) <= MAX_CLUSTERS
    validate_setting("clusters", cluster_count, is_valid, f"from 0 to {MAX_CLUSTERS}")
    if ray_address:
        ray_backend.validate_address(ray_address)
    resolved = _resolve_source(source, output_directory)
    is_video = resolved.kind is SourceKind.VIDEO
    root = None if is_video else scanning.get_source_root(resolved)
    keywords, settings = _resolve_settings(keywords, cluster_count)

    with OutputDirectory(output_directory, "label", overwrite) as outputs:
        if not (output_directory / JOURNAL_FILE).exists():
            check_no_existing_dataset(outputs, format or "coco", is_video)
            if not (is_video or next(scanning.scan_images(resolved, frame_range), None)):
                raise TokenCutError(f"{resolved.name}: no images found")
        with open_journal(output_directory) as journal:
            previous_root = get_source_directory(journal.description)
            options = {"format": format, "val": val_fraction, "clusters": cluster_count}
            layout = _resolve_layout(journal, outputs, options)
            keywords, settings = _resolve_settings(keywords, layout["clusters"])
            _resume_or_restart(journal, outputs, describe_run(root, settings))
            dataset = Dataset(journal, outputs, root or get_source_directory(journal.description))
            scanning.update_copy_records(dataset)
            writer = DatasetWriter(dataset, layout["format"])
            writer.check_edits()
            _store_layout(journal, layout)
            outputs.set_source_directory(dataset.source_root or resolved.path)
            scanning.synchronise_images(dataset, resolved, frame_range, previous_root)
            errors: list[TokenCutError] = []
            if is_video:
                extractor = FrameExtractor(dataset, resolved, frame_range)
                errors = extractor.extract_frames(settings.pixel_range, progress)
            if layout["clusters"]:
                journal.clear_labels_without_embeddings()
            labelled_count, pending_count = journal.count_labels()
            if not labelled_count + pending_count:
                raise errors[0] if errors else TokenCutError(f"{resolved.name}: no images found")
            if pending_count:
                with closing(_label_pending(dataset, keywords, ray_address)) as entries:
                    tracked = progress(entries, pending_count, "labelling")
                    journal.record_entries(_check_entries(tracked, journal, on_error))
            error_count = 0
            for error in chain(errors, _write_dataset(writer, settings.pixel_range, progress)):
                on_error(error)
                error_count += 1
            return LabelSummary(*journal.count_labels(), error_count)


def _resolve_settings(
    keywords: dict[str, Any], cluster_count: int | None
) -> tuple[dict[str, Any], Settings]:
    """Return `keywords` and their settings, with the detector if clusters need its embeddings."""
    if cluster_count and keywords.get("preset") != "paper":
        keywords = {"method": "detector"} | keywords
    settings = Settings.from_preset(**keywords)
    is_valid = settings.uses_detector or not cluster_count
    validate_setting("method", settings.method, is_valid, "'detector' with --clusters")
    return keywords, settings


def _resolve_source(source: str | Path, output_directory: Path) -> Source:
    """Classify `source`, and raise unless it is a video file, a directory or a glob of images."""
    if (resolved := resolve_source(source)).kind is not SourceKind.VIDEO:
        resolved = classify_source(source)  # a glob that matches one image remains a glob
    if resolved.kind is SourceKind.VIDEO:
        if not resolved.path.is_file():
            raise SettingsError(f"{resolved.name}: no such directory or video file")
        return resolved
    if resolved.kind not in (SourceKind.DIRECTORY, SourceKind.GLOB):
        raise SettingsError(
            f"the source must be a directory of images, a glob or a video file, got {resolved.name}"
        )
    root = scanning.get_source_root(resolved).resolve()
    for name in (ARCHIVE_DIRECTORY, *(f"images/{subset}" for subset in SUBSETS)):
        if root.is_relative_to((output_directory / name).resolve()):
            raise SettingsError(f"the source {resolved.name} is an output directory; change --out")
    return resolved


def _resume_or_restart(journal: Journal, outputs: OutputDirectory, current: JsonObject) -> None:
    """Resume if the journal's description matches `current`. Otherwise restart, given `overwrite`."""
    stored, is_version_1 = journal.description, journal.stored_version == 1
    if is_version_1:
        stored = migration.migrate_description(stored, current)
    differences = ", ".join(list_differences(stored, current)) if journal.has_labels() else ""
    if differences and not outputs.overwrite:
        raise SettingsError(
            f"{outputs.path} contains a run with other settings ({differences}); use those "
            "settings, change --out, or pass --overwrite to relabel all images"
        )
    if is_version_1:
        migration.register_unedited_files(journal, outputs)
    if differences:
        log.warning("relabelling all images (%s)", differences)
        journal.clear_labels()
    source = {key: value for key, value in (stored | current).items() if key == "folder"}
    if not journal.has_labels():
        stored = current
    elif stored["precision"] == "auto":
        stored = stored | {"precision": current["precision"]}
    journal.description = stored | source


def _resolve_layout(journal: Journal, outputs: OutputDirectory, options: JsonObject) -> JsonObject:
    """Return the stored layout, overridden by the `options` that are not None."""
    requested = {name: value for name, value in options.items() if value is not None}
    layout = _DEFAULT_LAYOUT | (stored := journal.layout) | requested
    is_split = any(journal.count_subset_images().values())
    if is_split and stored.get("val", layout["val"]) != layout["val"] and not outputs.overwrite:
        raise SettingsError(
            f"{outputs.path} was split with --val {stored['val']}, not {layout['val']}; pass "
            "--overwrite to split it again"
        )
    is_regrouped = stored.get("clusters", 0) != layout["clusters"] and not outputs.overwrite
    if is_regrouped and is_split and (name := find_edited_yolo_file(journal, outputs)):
        raise SettingsError(
            f"{outputs.path / name} was edited, and --clusters {layout['clusters']} would change "
            "the class ids; change --out, or pass --overwrite to write the labels again"
        )
    return layout


def _store_layout(journal: Journal, layout: JsonObject) -> None:
    if journal.layout.get("val", layout["val"]) != layout["val"]:
        journal.clear_target_subsets()
    if journal.layout.get("clusters", 0) != layout["clusters"]:
        journal.centroids = None
    journal.layout = layout


def _label_pending(
    dataset: Dataset, keywords: dict[str, Any], ray_address: str | None
) -> Generator[JournalEntry, None, None]:
    images = (
        (image.name, str(dataset.get_input_path(image).absolute()))
        for image in dataset.journal.iter_unlabelled()
    )
    if (precision := dataset.journal.description["precision"]) != "auto":
        keywords = keywords | {"precision": precision}
    if ray_address:
        yield from ray_backend.label_on_ray(ray_address, images, keywords)
    else:
        with TokenCut(**keywords) as cut:
            yield from label_images(cut, images)


def _write_dataset(
    writer: DatasetWriter, pixel_range: PixelRange | None, progress: ProgressCallback
) -> Iterator[TokenCutError]:
    """Write all output files, and yield the error of each image that cannot be copied."""
    dataset, journal = writer.dataset, writer.dataset.journal
    if journal.layout["clusters"]:
        _update_clusters(dataset)
    if writer.format == "instances":
        writer.write_instances()
    else:
        split_dataset(dataset, journal.layout["val"])
        writer.write_instances()
        errors = writer.write_images(pixel_range)
        yield from filter(None, progress(errors, journal.count_labels()[0], "copying images"))
        if "begun_in_precision" in journal.description and "yolo" in writer.format:
            migration.copy_edited_labels(dataset)
        writer.write_labels()
    if journal.centroids is not None:
        write_cluster_sheets(dataset, pixel_range, progress)
    dataset.remove_stale_files()


def _update_clusters(dataset: Dataset) -> None:
    """Fit the clusters, unless the stored ones are complete or an edited file refers to them."""
    journal, cluster_count = dataset.journal, dataset.journal.layout["clusters"]
    centroids = journal.centroids
    if centroids is None or (
        len(centroids) < cluster_count and not find_edited_yolo_file(journal, dataset.outputs)
    ):
        fit_clusters(journal, cluster_count)


def _check_entries(
    entries: Iterable[JournalEntry], journal: Journal, on_error: Callable[[object], None]
) -> Iterator[JournalEntry]:
    """Yield `entries`, reporting their errors. Raise if one differs from the first in precision."""
    precision = journal.description["precision"]
    for entry in entries:
        if precision == "auto":
            precision = entry.precision
            journal.description = journal.description | {"precision": precision}
        if entry.precision != precision:
            raise TokenCutError(
                f"workers selected different precisions, {precision} and {entry.precision}; run "
                f"the same command again to continue with {precision}"
            )
        if entry.error:
            on_error(entry.error)
        yield entry
