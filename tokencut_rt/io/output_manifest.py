"""The manifest of the files that the commands wrote, with a fingerprint of each.

It is an SQLite database, so that memory use is independent of the file count and several commands
can write to one directory.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokencut_rt.errors import TokenCutError
from tokencut_rt.models.format_version import check_format_version

FORMAT_VERSION = 1
FILE_NAME = ".tokencut-outputs"
_PAGE_ROWS = 1000
# A file is recorded before it is replaced, so after a crash it matches one of two fingerprints.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS files
    (name BLOB PRIMARY KEY, command TEXT, run TEXT, fingerprint TEXT, previous TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS originals (command TEXT PRIMARY KEY, folder BLOB);
PRAGMA user_version = {FORMAT_VERSION};
"""


class OutputManifest:
    """The manifest database at `path`. The first write creates it. Use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._database: sqlite3.Connection | None = None

    def get_entry(self, name: str) -> tuple[str | None, list[str]]:
        """Return the command that wrote the file `name`, and the file's valid fingerprints."""
        query = "SELECT command, fingerprint, previous FROM files WHERE name = ?"
        for command, *fingerprints in self._run_sql(query, os.fsencode(name)):
            return command, fingerprints
        return None, []

    def record_file(
        self, name: str, command: str, run_id: str, fingerprint: str, previous: str | None
    ) -> None:
        query = "INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?)"
        self._run_sql(query, os.fsencode(name), command, run_id, fingerprint, previous, create=True)

    def update_run_id(self, name: str, run_id: str) -> None:
        self._run_sql("UPDATE files SET run = ? WHERE name = ?", run_id, os.fsencode(name))

    def delete_entry(self, name: str) -> None:
        self._run_sql("DELETE FROM files WHERE name = ?", os.fsencode(name))

    def list_stale_files(self, command: str, run_id: str, prefix: str) -> Iterator[str]:
        """Yield the file names with `prefix` that `command` wrote in runs other than `run_id`."""
        query = (
            "SELECT name FROM files WHERE name >= ? AND name < ? AND command = ? AND run != ? "
            f"ORDER BY name LIMIT {_PAGE_ROWS}"
        )
        start = os.fsencode(prefix)
        end = start + b"\xff" * 4
        while rows := self._run_sql(query, start, end, command, run_id):
            yield from (os.fsdecode(name) for (name,) in rows)
            start = rows[-1][0] + b"\0"

    def set_source_directory(self, command: str, directory: Path) -> None:
        """Record that the images which `command` writes are copies of those in `directory`."""
        relative = os.path.relpath(directory.resolve(), self.path.parent.resolve())
        query = "INSERT OR REPLACE INTO originals VALUES (?, ?)"
        self._run_sql(query, command, os.fsencode(relative), create=True)

    def get_source_directory(self, command: str) -> Path | None:
        rows = self._run_sql("SELECT folder FROM originals WHERE command = ?", command)
        return (self.path.parent / os.fsdecode(rows[0][0])).resolve() if rows else None

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _run_sql(self, query: str, *values: object, create: bool = False) -> list[Any]:
        try:
            if not self._database:
                if not (create or os.path.exists(self.path)):
                    return []
                self._database = self._open_database()
            return self._database.execute(query, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            raise TokenCutError(
                f"cannot use the output manifest {self.path}: {error}. If the disk is full, free "
                "some space; if the manifest is corrupt, delete it."
            ) from error

    def _open_database(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(
            self.path, timeout=30, isolation_level=None, check_same_thread=False
        )
        try:
            database.execute("PRAGMA synchronous = OFF")  # the output files are not synced either
            (version,) = database.execute("PRAGMA user_version").fetchone()
            check_format_version(self.path, version, FORMAT_VERSION)
            if version == 0:
                database.executescript(_SCHEMA)
        except BaseException:
            database.close()
            raise
        return database


def filter_generated_images(paths: Iterable[Path], root: Path | None = None) -> Iterator[Path]:
    """Yield `paths`, except the images that a command wrote.

    The image copies of a label run are valid input. They are skipped only if they would be
    duplicates, that is, if their source directory is inside the search directory `root`.
    """
    real_root = Path(os.path.realpath(root)) if root else None
    with ExitStack() as stack:
        manifests: dict[Path, OutputManifest] = {}

        @lru_cache(maxsize=256)
        def find_manifests(directory: Path) -> list[tuple[OutputManifest, Path]]:
            real = Path(os.path.realpath(directory))
            owners = [owner for owner in (real, *real.parents) if os.path.exists(owner / FILE_NAME)]
            for owner in set(owners) - set(manifests):
                manifests[owner] = stack.enter_context(closing(OutputManifest(owner / FILE_NAME)))
            return [(manifests[owner], real.relative_to(owner)) for owner in owners]

        def is_generated(path: Path) -> bool:
            for manifest, directory in find_manifests(path.parent):
                with suppress(TokenCutError):  # an unreadable manifest must not hide input files
                    command, _ = manifest.get_entry((directory / path.name).as_posix())
                    if command:
                        source = manifest.get_source_directory(command)
                        return source is None or real_root in (source, *source.parents)
            return False

        yield from (path for path in paths if not is_generated(path))
