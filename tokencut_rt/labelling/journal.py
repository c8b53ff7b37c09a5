"""A label run's state, in an SQLite database with one row per image."""

import base64
import enum
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from typing_extensions import NotRequired

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.models.format_version import check_format_version

FORMAT_VERSION = 3
JOURNAL_FILE = "journal.sqlite"
SUBSETS = ("train", "val")
_PAGE_SIZE = 200
_COMMIT_INTERVAL_SECONDS = 2.0
# Element i migrates the schema from version i. `places` stores each image's dataset location
# permanently, so that an edited label stays with it. `ImageRecord` describes the columns.
_MIGRATIONS = (
    """
    CREATE TABLE run (description TEXT);
    CREATE TABLE images (name BLOB PRIMARY KEY, stamp TEXT, present INTEGER, label TEXT, error TEXT);
    """,
    """
    ALTER TABLE run ADD COLUMN layout TEXT DEFAULT '{}';
    CREATE TABLE places
        (name BLOB PRIMARY KEY, folded TEXT UNIQUE, stem TEXT, subset TEXT, suffix TEXT);
    """,
    """
    ALTER TABLE run ADD COLUMN clusters TEXT DEFAULT '{}';
    ALTER TABLE images ADD COLUMN scanned_stamp TEXT;
    ALTER TABLE places ADD COLUMN target_subset TEXT;
    ALTER TABLE places ADD COLUMN digest TEXT;
    ALTER TABLE places ADD COLUMN is_outdated INTEGER DEFAULT 0;
    CREATE INDEX places_by_digest ON places (digest);
    UPDATE places SET target_subset = subset;
    """,
)
_RECORD_COLUMNS = (
    "present, stamp, scanned_stamp, error, target_subset, digest, is_outdated, subset, stem, suffix"
)
_TABLES = "images LEFT JOIN places USING (name)"


class ImageLabel(TypedDict):
    width: int
    height: int
    objects: list[JsonObject]  # COCO annotations, with RLE masks; a named one has "class_name"
    embeddings: NotRequired[list[str]]  # from `encode_vectors`; the cut and release 0.2.0 have none


class JournalEntry(NamedTuple):
    """An image's name, with its `ImageLabel` as JSON or its error."""

    name: str
    label: str | None
    error: str | None
    precision: str | None = None
    """The engine's precision."""


class DatasetLocation(NamedTuple):
    """An image's location in the dataset. `suffix` is None until the image has been copied."""

    subset: str
    stem: str
    suffix: str | None = None

    @property
    def image_path(self) -> str:
        return f"images/{self.subset}/{self.stem}{self.suffix}"

    @property
    def label_path(self) -> str:
        return f"labels/{self.subset}/{self.stem}.txt"


class Presence(enum.IntEnum):
    ABSENT = 0
    """The image is not in the dataset."""
    IN_SOURCE = 1
    COPY_ONLY = 2
    """The image is in the dataset and has no source file: it is a frame, or its source is gone."""


class ImageRecord(NamedTuple):
    """An image's state, without its label. A stamp is a file's size and mtime."""

    name: str
    """The path relative to the source root, or a video frame's name from `format_frame_name`."""
    presence: Presence
    stamp: str | None
    """The source file's stamp when it was labelled."""
    scanned_stamp: str | None
    """Its stamp in the current scan: "" if it is inaccessible, and None if it was not listed."""
    error: str | None
    target_subset: str | None
    """The subset that the split selected, or None. It differs from `location` until files are moved."""
    digest: str | None
    """The source file's hash when it was copied."""
    is_outdated: bool
    """Whether the copy predates the run's settings."""
    location: DatasetLocation | None


def encode_vectors(vectors: np.ndarray) -> list[str]:
    """Encode each row of `vectors` as float16 in Base64."""
    return [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f2")]


def decode_vectors(rows: list[str]) -> np.ndarray:
    return np.array([np.frombuffer(base64.b64decode(row), "<f2") for row in rows], np.float32)


def format_frame_name(video_digest: str, frame_number: int) -> str:
    """Return the name of a video's frame. The leading slash distinguishes it from relative paths."""
    return f"/{video_digest}/{frame_number:09d}"


def is_frame_name(name: str) -> bool:
    return name.startswith("/")


@contextmanager
def open_journal(directory: Path, read_only: bool = False) -> Iterator["Journal"]:
    """Open or create the journal in `directory`, and lock it exclusively.

    If `read_only`, yield an in-memory copy instead. The first commit makes a migration permanent.
    """
    directory.mkdir(parents=True, exist_ok=True)
    uri = f"{(directory / JOURNAL_FILE).absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}"
    try:
        with ExitStack() as stack:
            file = database = stack.enter_context(
                closing(sqlite3.connect(uri, timeout=0, uri=True))
            )
            if read_only:
                # `backup` would wait for a lock indefinitely, so acquire it first.
                file.executescript("BEGIN; SELECT 1 FROM sqlite_master;")
                file.backup(database := stack.enter_context(closing(sqlite3.connect(":memory:"))))
            else:
                file.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            yield Journal(database, directory / JOURNAL_FILE)
    except sqlite3.Error as error:
        if "locked" in str(error):
            raise TokenCutError(f"another run is writing to {directory}") from error
        raise TokenCutError(
            f"cannot use {directory / JOURNAL_FILE}: {error}. "
            "If the disk is full, free some space and run the same command to resume."
        ) from error


class Journal:
    """The images of a run, with their labels and dataset locations. Use `open_journal`."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database = database
        self._committed_at = time.monotonic()
        self.stored_version: int = database.execute("PRAGMA user_version").fetchone()[0]
        check_format_version(path, self.stored_version, FORMAT_VERSION)
        if not self.stored_version and database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise SettingsError(f"{path} is not a label journal; change --out")
        if script := "".join(_MIGRATIONS[self.stored_version :]):
            database.executescript(f"BEGIN; {script} PRAGMA user_version = {FORMAT_VERSION};")

    @property
    def description(self) -> JsonObject:
        """Everything that the labels depend on, as `describe_run` returns it."""
        return self._read_json("description")

    @description.setter
    def description(self, value: JsonObject) -> None:
        self._write_json("description", value)

    @property
    def layout(self) -> JsonObject:
        """The options "format", "val" and "clusters", which affect only the output files."""
        return self._read_json("layout")

    @layout.setter
    def layout(self, value: JsonObject) -> None:
        self._write_json("layout", value)

    @property
    def centroids(self) -> np.ndarray | None:
        """The (clusters, channels) centroids of the unnamed objects' embeddings, if they are grouped."""
        rows = self._read_json("clusters").get("centroids")
        return decode_vectors(rows) if rows else None

    @centroids.setter
    def centroids(self, value: np.ndarray | None) -> None:
        self._write_json("clusters", {} if value is None else {"centroids": encode_vectors(value)})

    def record_scan(self, files: Iterable[tuple[str, str]]) -> None:
        """Store the (name, stamp) `files` as the current scan, which `apply_scan` puts into effect."""
        self._database.execute("UPDATE images SET scanned_stamp = NULL")
        self._database.executemany(
            "INSERT INTO images (name, present, scanned_stamp) VALUES (?, 0, ?) "
            "ON CONFLICT (name) DO UPDATE SET scanned_stamp = excluded.scanned_stamp",
            ((os.fsencode(name), stamp) for name, stamp in files),
        )

    def apply_scan(self) -> None:
        """Make the scanned images those that are IN_SOURCE. A changed stamp invalidates a label."""
        with self._database:
            self._database.execute(
                "UPDATE images SET present = ? WHERE present = ?",
                (Presence.ABSENT, Presence.IN_SOURCE),
            )
            self._database.execute(
                "UPDATE images SET present = ?, error = NULL, stamp = scanned_stamp, "
                "label = iif(stamp = scanned_stamp, label, NULL) WHERE scanned_stamp IS NOT NULL",
                [Presence.IN_SOURCE],
            )

    def set_presence(self, name: str, presence: Presence) -> None:
        """Set the `presence` of image `name`, and remove it from the current scan."""
        self._update_row("images", name, present=presence, scanned_stamp=None)

    def rename_image(self, name: str, new_name: str) -> None:
        """Give the label and the location of `name` to `new_name`, which must have no location.

        Both names keep their entries in the current scan.
        """
        old, new = os.fsencode(name), os.fsencode(new_name)
        self._insert_image(new_name)
        self._database.execute(
            "UPDATE images SET (stamp, present, label) = "
            "(SELECT stamp, present, label FROM images WHERE name = ?) WHERE name = ?",
            (old, new),
        )
        self._database.execute("UPDATE places SET name = ? WHERE name = ?", (new, old))
        self._update_row("images", name, stamp=None, present=Presence.ABSENT, label=None)

    def has_labels(self) -> bool:
        query = "SELECT 1 FROM images WHERE label IS NOT NULL"
        return self._database.execute(query).fetchone() is not None

    def clear_labels(self) -> None:
        self._database.execute("UPDATE images SET label = NULL")
        self._database.execute("UPDATE places SET is_outdated = 1")
        self._database.execute("UPDATE run SET clusters = '{}'")

    def clear_labels_without_embeddings(self) -> None:
        """Make the images whose objects have no embeddings, as in release 0.2.0, pending again."""
        for image, label in self.iter_labelled():
            if label["objects"] and "embeddings" not in label:
                self._update_row("images", image.name, label=None)

    def count_labels(self) -> tuple[int, int]:
        """Return the numbers of present images with and without a label."""
        query = "SELECT count(label), count(*) - count(label) FROM images WHERE present"
        return self._database.execute(query).fetchone()

    def record_entries(self, entries: Iterable[JournalEntry]) -> None:
        """Store `entries`. A crash loses at most one commit interval, which the next run repeats."""
        try:
            for entry in entries:
                error = entry.error and ascii(entry.error)[1:-1]
                self._update_row("images", entry.name, label=entry.label, error=error)
                self.commit_periodically()
        finally:
            self.commit()

    def get_image(self, name: str) -> ImageRecord | None:
        return next(self._iter_records("name = ?", os.fsencode(name)), None)

    def iter_images(self, prefix: str = "") -> Iterator[ImageRecord]:
        """Yield the present images whose names start with `prefix`."""
        start = os.fsencode(prefix)
        return self._iter_records("present AND name < ?", start + b"\xff" * 256, after=start)

    def iter_copied(self) -> Iterator[ImageRecord]:
        """Yield the images, present or absent, for which a copy was written."""
        return self._iter_records("suffix IS NOT NULL")

    def iter_new(self) -> Iterator[ImageRecord]:
        """Yield the accessible images of the current scan that have no location."""
        return self._iter_records("scanned_stamp != '' AND stem IS NULL")

    def iter_unscanned(self, digest: str | None = None) -> Iterator[ImageRecord]:
        """Yield the copied images that have no accessible source, optionally only those of `digest`."""
        condition = "coalesce(scanned_stamp, '') = '' AND suffix IS NOT NULL"
        if digest is None:
            return self._iter_records(condition)
        return self._iter_records(f"{condition} AND digest = ?", digest)

    def iter_unlabelled(self) -> Iterator[ImageRecord]:
        return self._iter_records("present AND label IS NULL")

    def iter_unsplit(self) -> Iterator[ImageRecord]:
        """Yield the labelled images that have no target subset."""
        return self._iter_records("present AND label IS NOT NULL AND target_subset IS NULL")

    def iter_labelled(self, subset: str | None = None) -> Iterator[tuple[ImageRecord, ImageLabel]]:
        """Yield the labelled images, optionally only those with a copy in `subset`."""
        condition = "present AND label IS NOT NULL"
        if subset:
            condition += " AND suffix IS NOT NULL AND subset = ?"
        columns, values = f"label, {_RECORD_COLUMNS}", [subset] if subset else []
        for name, label, *row in self._iter_rows(columns, condition, *values):
            yield _parse_record(name, *row), json.loads(label)

    def count_subset_images(self, only_copied: bool = False) -> dict[str, int]:
        """Return the number of labelled images for each target subset."""
        query = (
            f"SELECT target_subset, count(label) FROM {_TABLES} WHERE present "
            "AND target_subset IS NOT NULL AND (suffix IS NOT NULL OR NOT ?) GROUP BY target_subset"
        )
        return dict.fromkeys(SUBSETS, 0) | dict(self._database.execute(query, [only_copied]))

    def try_assign(self, name: str, location: DatasetLocation, normalised_stem: str) -> bool:
        """Assign `location` to image `name`, or return False if `normalised_stem` is in use."""
        self._insert_image(name)
        query = (
            "INSERT INTO places (name, folded, stem, subset) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (folded) DO NOTHING"
        )
        values = os.fsencode(name), normalised_stem, location.stem, location.subset
        return self._database.execute(query, values).rowcount == 1

    def set_subset(self, name: str, subset: str) -> None:
        """Record that the files of image `name` are in `subset`, and are to stay there."""
        self._update_row("places", name, subset=subset, target_subset=subset)

    def set_target_subset(self, name: str, subset: str) -> None:
        self._update_row("places", name, target_subset=subset)

    def clear_target_subsets(self) -> None:
        self._database.execute("UPDATE places SET target_subset = NULL")

    def record_copy(self, name: str, suffix: str | None, digest: str | None) -> None:
        """Record the copy of image `name`, or with None that it has none."""
        self._update_row("places", name, suffix=suffix, digest=digest, is_outdated=False)

    def commit(self) -> None:
        self._database.commit()
        self._committed_at = time.monotonic()

    def commit_periodically(self) -> None:
        if time.monotonic() - self._committed_at > _COMMIT_INTERVAL_SECONDS:
            self.commit()

    def _insert_image(self, name: str) -> None:
        query = "INSERT OR IGNORE INTO images (name, present) VALUES (?, 0)"
        self._database.execute(query, [os.fsencode(name)])

    def _update_row(self, table: str, name: str, **values: object) -> None:
        query = f"UPDATE {table} SET {', '.join(f'{key} = ?' for key in values)} WHERE name = ?"
        self._database.execute(query, [*values.values(), os.fsencode(name)])

    def _read_json(self, column: str) -> JsonObject:
        row = self._database.execute(f"SELECT {column} FROM run").fetchone()
        return json.loads(row[0]) if row else {}

    def _write_json(self, column: str, value: JsonObject) -> None:
        with self._database:
            if not self._database.execute("SELECT 1 FROM run").fetchone():
                self._database.execute("INSERT INTO run (description) VALUES ('{}')")
            self._database.execute(f"UPDATE run SET {column} = ?", [json.dumps(value)])

    def _iter_records(
        self, condition: str, *values: object, after: bytes = b""
    ) -> Iterator[ImageRecord]:
        rows = self._iter_rows(_RECORD_COLUMNS, condition, *values, after=after)
        return (_parse_record(*row) for row in rows)

    def _iter_rows(
        self, columns: str, condition: str, *values: object, after: bytes = b""
    ) -> Iterator[Any]:
        """Yield (name, *columns) for the names past `after`, in pages so that callers can update rows."""
        query = (
            f"SELECT name, {columns} FROM {_TABLES} WHERE {condition} AND name > ? "
            f"ORDER BY name LIMIT {_PAGE_SIZE}"
        )
        while rows := self._database.execute(query, [*values, after]).fetchall():
            yield from ((os.fsdecode(name), *row) for name, *row in rows)
            after = rows[-1][0]


def _parse_record(name: str, presence: int, *columns: Any) -> ImageRecord:
    stamp, scanned_stamp, error, target_subset, digest, is_outdated, subset, stem, suffix = columns
    location = DatasetLocation(subset, stem, suffix) if subset else None
    state = stamp, scanned_stamp, error, target_subset, digest, bool(is_outdated)
    return ImageRecord(name, Presence(presence), *state, location)
