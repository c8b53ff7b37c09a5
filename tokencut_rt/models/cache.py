"""The build cache. An entry is named `<kind>-<hash of its key>-<hash of its bytes>.<suffix>`.

The checksum is in the name, so that one atomic rename publishes both the entry and its checksum.
"""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import xxhash

from tokencut_rt.errors import TokenCutError

log = logging.getLogger(__name__)
T = TypeVar("T")
BuildEntry = Callable[[Path], object]


def hash_file(path: Path) -> str:
    """Return the XXH3-64 digest of the file's bytes, in hexadecimal."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.hexdigest()


def get_entry_digest(entry: Path) -> str:
    """Return the checksum that is in the file name of a cache entry."""
    return entry.stem.rpartition("-")[2]


def is_intact(entry: Path) -> bool:
    """Return whether `entry` is readable and matches the checksum in its name."""
    try:
        return hash_file(entry) == get_entry_digest(entry)
    except OSError:
        return False


@dataclass(frozen=True)
class Cache:
    """A directory of built files, shared between processes.

    The methods identify an entry by a `name`, such as "keys.onnx", and a JSON-serialisable `key`
    that holds all the inputs of the build. `build(path)` must write the entry's bytes to `path`.
    """

    directory: Path
    export_directory: Path | None = None  # a second, read-only search directory
    used_entries: set[Path] = field(default_factory=set)  # the files that an export copies

    @property
    def is_writable(self) -> bool:
        """Whether `directory` can store entries for later processes."""
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            return os.access(self.directory, os.W_OK)
        return False

    def find_entry(self, name: str, key: object, prefer_export: bool = False) -> Path | None:
        """Return an intact entry, or None. With `prefer_export`, search `export_directory` first."""
        pattern = _format_entry_name(name, key, "*")
        roots = filter(None, (self.directory, self.export_directory)[:: -1 if prefer_export else 1])
        return next(
            (path for root in roots for path in root.glob(pattern) if is_intact(path)), None
        )

    def fetch_entry(self, name: str, key: object, build: BuildEntry) -> Path:
        """Return the entry's path, calling `build` first if there is no intact entry."""
        entry = self.find_entry(name, key) or self._write_entry(name, key, build, reuse=True)
        self.used_entries.add(entry)
        return entry

    def load_entry(self, name: str, key: object, build: BuildEntry, read: Callable[[Path], T]) -> T:
        """Return `read(entry)`. Rebuild a stored entry once if `read` raises RuntimeError on it."""
        if stored := self.find_entry(name, key):
            try:
                loaded = read(stored)
                self.used_entries.add(stored)
                return loaded
            except RuntimeError as error:
                log.info("rebuilding %s: %s", stored.name, error)
        entry = self._write_entry(name, key, build, reuse=not stored)
        self.used_entries.add(entry)
        return read(entry)

    def replace_entry(self, name: str, key: object, build: BuildEntry) -> Path:
        """Call `build` even if the entry exists, and return the new entry's path."""
        return self._write_entry(name, key, build, reuse=False)

    def _write_entry(self, name: str, key: object, build: BuildEntry, reuse: bool) -> Path:
        """Build under a file lock. With `reuse`, accept what the lock's previous holder built."""
        from filelock import FileLock

        if self.export_directory and not self.is_writable:
            with suppress(OSError):  # raised if there is no writable temporary directory either
                directory = Path(_create_temporary_directory(self.directory).name)
                return Cache(directory)._write_entry(name, key, build, reuse)
        # The temporary name is fixed, so the files of killed writers do not accumulate.
        temporary_path = self.directory / f".{_format_entry_name(name, key, 'partial')}"
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(temporary_path.with_suffix(".lock")):
                if reuse and (existing := self.find_entry(name, key)):
                    return existing
                log.debug("building %s", name)
                try:
                    build(temporary_path)
                    for outdated in self.directory.glob(_format_entry_name(name, key, "*")):
                        outdated.unlink()
                    entry_name = _format_entry_name(name, key, hash_file(temporary_path))
                    return temporary_path.replace(self.directory / entry_name)
                finally:
                    temporary_path.unlink(missing_ok=True)
        except OSError as error:
            raise TokenCutError(
                f"cannot write {name} to the cache {self.directory}: {error.strerror or error}. "
                "Set TOKENCUT_CACHE to a writable directory with free space."
            ) from error


@cache
def _create_temporary_directory(cache_directory: Path) -> "TemporaryDirectory[str]":
    """Return this process's substitute for a read-only cache. It is removed at exit."""
    directory = TemporaryDirectory(prefix="tokencut-")
    log.warning(
        "the cache %s is read-only, so every start rebuilds what the exported directory lacks: "
        "export it again on this machine",
        cache_directory,
    )
    return directory


def _format_entry_name(name: str, key: object, digest: str) -> str:
    kind, _, suffix = name.rpartition(".")
    key_digest = xxhash.xxh3_64_hexdigest(json.dumps(key, sort_keys=True).encode())
    return f"{kind}-{key_digest}-{digest}.{suffix}"
