"""Atomic file replacement and atomic appends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from tokencut_rt.errors import TokenCutError


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds."""
    # The temporary name is deterministic, so the file that a killed process left is reused.
    name = xxhash.xxh3_64_hexdigest(os.fsencode(path.name))
    temporary = path.with_name(f".tokencut-{name}{path.suffix}")
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.unlink(missing_ok=True)
            yield temporary
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


class AtomicAppender:
    """A new append-only file. `write` buffers data, and `commit` appends all of it or nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending = bytearray()
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)

    def write(self, data: bytes) -> int:
        self._pending += data
        return len(data)

    def commit(self) -> None:
        start = self._file.tell()
        try:
            with translate_write_errors(self._path):
                while (written := self._file.tell() - start) < len(self._pending):
                    self._file.write(self._pending[written:])
            self._pending.clear()
        except BaseException:  # a full disk or a signal: remove the partial record
            with suppress(OSError):
                self._file.seek(start)
                self._file.truncate()
            raise

    def close(self) -> None:
        self._file.close()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `TokenCutError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise TokenCutError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_text(text, "utf-8")
