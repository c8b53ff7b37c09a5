"""The overwrite policy for all command output.

A command replaces or deletes a file only if the same command wrote it and it is unmodified. This is
checked before the work starts, and again on each write. `overwrite` permits replacing other files,
but never deleting them.
"""

import logging
import os
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.host import get_cache_directory
from tokencut_rt.io.output_manifest import FILE_NAME, OutputManifest
from tokencut_rt.io.sinks.atomic import AtomicAppender, replace_atomically, translate_write_errors
from tokencut_rt.models.cache import hash_file
from tokencut_rt.runtime.settings import PathLike

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger(__name__)
_MAX_REPORTED_CONFLICTS = 3
_CHUNK_BYTES = 1 << 18


class OutputDirectory:
    """The output directory of one run of `command`. File names are relative, with forward slashes.

    The manifest is a hidden file in the directory, so it remains valid if the directory is moved.
    """

    def __init__(self, path: PathLike, command: str, overwrite: bool = False) -> None:
        self.path = Path(path).expanduser()
        self.command = command
        self.overwrite = overwrite
        self._run_id = uuid.uuid4().hex[:12]
        self._lock: BaseFileLock | None = None
        self._manifest = OutputManifest(self.path / FILE_NAME)

    def acquire_lock(self) -> None:
        """Exclude other runs of this command until `close`, or raise if one holds the directory."""
        from filelock import FileLock, Timeout

        if self._lock:
            return
        lock = FileLock(self.path / f".tokencut-{self.command}.lock", timeout=0, thread_local=False)
        with translate_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise TokenCutError(f"another run is writing to {self.path}") from None
        self._lock = lock

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise an error if the directory, or any file in `names`, must not be written."""
        _check_directory(self.path)
        if conflicts := self.describe_conflicts(names):
            raise SettingsError(f"{conflicts}. Choose another output path, or pass --overwrite")

    def describe_conflicts(self, names: Iterable[str]) -> str:
        """Describe the first conflicts among `names` and count the rest. Return "" if there is none."""
        conflicts = filter(None, map(self.find_conflict, names))
        reported = list(islice(conflicts, _MAX_REPORTED_CONFLICTS))
        if remaining_count := sum(1 for _ in conflicts):
            reported.append(f"and {remaining_count} more")
        return "; ".join(reported)

    def find_conflict(self, name: str) -> str | None:
        """Return the reason why the file `name` must not be written, or None."""
        path = self.path / name
        if not os.path.lexists(path):
            return None
        if os.path.exists(path) and not os.path.isfile(path):
            raise SettingsError(f"{path} is not a regular file, and cannot be replaced")
        if self.overwrite or self.is_managed(name):
            return None
        if self.is_recorded(name):
            return f"{path} was edited since `tokencut {self.command}` wrote it"
        return f"{path} exists, and is not a recorded output of `tokencut {self.command}`"

    def is_managed(self, name: str) -> bool:
        """Return whether this command wrote the file `name` and it is unmodified."""
        command, fingerprints = self._get_entry(name)
        if command != self.command:
            return False
        try:
            return _matches_fingerprint(self.path / name, fingerprints)
        except OSError:
            return False

    def is_recorded(self, name: str) -> bool:
        """Return whether this command wrote the file `name`, which may have been edited since."""
        return self._get_entry(name)[0] == self.command

    def is_edited(self, name: str) -> bool:
        """Return whether the file `name` exists with content that this command did not write."""
        return os.path.lexists(self.path / name) and not self.is_managed(name)

    def register_file(self, name: str) -> None:
        """Record the existing file `name` as an output of this run."""
        self._record_file(name, _compute_fingerprint(self.path / name))

    def mark_current(self, name: str) -> None:
        """Assign the file `name` to this run, so that it is not stale."""
        self._manifest.update_run_id(name, self._run_id)

    def set_source_directory(self, directory: Path) -> None:
        """Record that this command's images are copies of those in `directory`."""
        self._manifest.set_source_directory(self.command, directory)

    @contextmanager
    def write_atomically(self, name: str) -> Iterator[Path]:
        """Yield a temporary path with the same suffix, and rename it to `name` if the block succeeds."""
        path = self.path / name
        with replace_atomically(path) as temporary:
            yield temporary
            if conflict := self.find_conflict(name):
                raise TokenCutError(f"{conflict}; it was not replaced")
            previous = _compute_fingerprint(path) if self.is_managed(name) else None
            self._record_file(name, _compute_fingerprint(temporary), previous)

    def write_text(self, name: str, text: str) -> None:
        with self.write_atomically(name) as temporary:
            temporary.write_text(text, "utf-8")

    def open_appender(self, name: str) -> AtomicAppender:
        """Truncate the file `name` and open it for appends, which survive a killed run."""
        self.write_text(name, "")
        return _RecordedAppender(self, name)

    def move_file(self, name: str, new_name: str) -> None:
        """Rename the file `name` with its record, so that an edited file remains an edited one."""
        path = self.path / new_name
        if os.path.lexists(path):
            raise TokenCutError(f"cannot move {self.path / name} to {path}, which exists")
        self.copy_record(name, new_name)
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(path)
        self.remove_file(name)

    def copy_record(self, name: str, new_name: str) -> None:
        """Record `new_name` with the fingerprints of `name`, which are empty if it has no record."""
        self._record_file(new_name, *self._get_entry(name)[1] or [""])

    def list_stale_files(self, prefix: str = "") -> Iterator[str]:
        """Yield the file names with `prefix` that earlier runs wrote and this run has not."""
        return self._manifest.list_stale_files(self.command, self._run_id, prefix)

    def remove_stale_files(self, prefix: str = "") -> None:
        for name in self.list_stale_files(prefix):
            self.remove_file(name)

    def remove_file(self, name: str) -> None:
        """Delete the file `name` if it is managed, and any directories that become empty."""
        path = self.path / name
        if self.is_managed(name):
            with translate_write_errors(path):
                path.unlink()
        if not os.path.lexists(path):
            if self.is_recorded(name):
                with suppress(OSError):
                    for parent in list(Path(name).parents)[:-1]:
                        (self.path / parent).rmdir()
            self._manifest.delete_entry(name)

    def close(self) -> None:
        self._manifest.close()
        if self._lock:
            self._lock.release()
        self._lock = None

    def __enter__(self) -> "OutputDirectory":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _get_entry(self, name: str) -> tuple[str | None, list[str]]:
        # The manifest is untrusted input: ignore names outside the directory.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            return None, []
        return self._manifest.get_entry(name)

    def _record_file(self, name: str, fingerprint: str, previous: str | None = None) -> None:
        self._manifest.record_file(name, self.command, self._run_id, fingerprint, previous)


class OutputFile:
    """A single output file of `command`. The constructor raises an error if it must not be written."""

    def __init__(self, path: PathLike, command: str, overwrite: bool = False) -> None:
        self.path = Path(path).expanduser()
        self._directory = _ParentDirectory(self.path.parent, command, overwrite)
        self._directory.check_writable([self.path.name])

    def write_atomically(self) -> AbstractContextManager[Path]:
        """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds."""
        return self._directory.write_atomically(self.path.name)

    def write_text(self, text: str) -> None:
        self._directory.write_text(self.path.name, text)

    def write_incrementally(self) -> AbstractContextManager[AtomicAppender]:
        """Truncate the file and yield its appender, for output that must survive a killed run."""
        return closing(self._directory.open_appender(self.path.name))


class _RecordedAppender(AtomicAppender):
    """Records each append in the manifest beforehand, so that the file is recognised after a crash."""

    def __init__(self, outputs: OutputDirectory, name: str) -> None:
        super().__init__(outputs.path / name)
        self._outputs = outputs
        self._name = name
        self._digest = xxhash.xxh3_64()

    def commit(self) -> None:
        digest, size = self._digest.copy(), self._file.tell()
        digest.update(self._pending)
        unfinished = f"{self._digest.hexdigest()} {size} {size + len(self._pending)}"
        self._outputs._record_file(self._name, digest.hexdigest(), unfinished)
        super().commit()
        self._digest = digest

    def close(self) -> None:
        super().close()
        with suppress(OSError, TokenCutError):  # on a full disk, the last record remains valid
            self._outputs.register_file(self._name)


class _ParentDirectory(OutputDirectory):
    """The parent of an `OutputFile`. Its manifest is in the cache, keyed by absolute path.

    If the cache is read-only, the file is still written, and the next run requires `overwrite`.
    """

    def _get_entry(self, name: str) -> tuple[str | None, list[str]]:
        with self._open_manifest() as manifest:
            return manifest.get_entry(str(self.path.resolve() / name))
        return None, []

    def _record_file(self, name: str, fingerprint: str, previous: str | None = None) -> None:
        with self._open_manifest() as manifest:
            key = str(self.path.resolve() / name)
            manifest.record_file(key, self.command, self._run_id, fingerprint, previous)

    @contextmanager
    def _open_manifest(self) -> Iterator[OutputManifest]:
        try:
            with closing(OutputManifest(get_cache_directory() / ".written-files")) as manifest:
                yield manifest
        except TokenCutError as error:
            log.debug("%s", error)


def normalise_name(name: str) -> str:
    """Normalise `name` for comparison on file systems that ignore case and Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def _check_directory(directory: Path) -> None:
    ancestor = next(filter(os.path.lexists, (directory, *directory.absolute().parents)))
    if not ancestor.is_dir():
        raise SettingsError(f"cannot write into {directory}: {ancestor} is not a directory")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise TokenCutError(f"cannot write into {directory}: {ancestor} is read-only")


def _compute_fingerprint(path: Path) -> str:
    return "a link" if path.is_symlink() else hash_file(path)


def _matches_fingerprint(path: Path, fingerprints: list[str]) -> bool:
    """Return whether the file at `path` matches any of `fingerprints`, which have three forms.

    "DIGEST" is a complete file. "DIGEST START END" is an append from offset START to END that may be
    unfinished, with the digest of the first START bytes. "SIZE MTIME" is release 0.2.0's form of it.
    """
    status = path.lstat()
    if f"{status.st_size} {status.st_mtime_ns}" in fingerprints:
        return True
    for fingerprint in filter(None, fingerprints):
        match fingerprint.split():
            case [digest, start, end] if int(start) <= status.st_size < int(end):
                if _hash_prefix(path, int(start)) == digest:
                    return True
    return _compute_fingerprint(path) in fingerprints


def _hash_prefix(path: Path, byte_count: int) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(min(_CHUNK_BYTES, byte_count - file.tell())):
            digest.update(chunk)
    return digest.hexdigest()
