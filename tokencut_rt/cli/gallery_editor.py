"""The examples that users name in the preview, and the file in which they are saved."""

import os
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.cli.console import print_message
from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.sinks.atomic import translate_write_errors
from tokencut_rt.models.gallery_file import Example
from tokencut_rt.runtime.structures.result import Detections, JsonObject

_MAX_SUGGESTED_NAMES = 200


class GalleryEditor:
    """Adds examples to the gallery of a running `cut`, and saves the gallery after each change.

    It saves to `source` if that is a gallery file. Without one, or if another program has changed
    that file, it saves to a new file in the current directory, so that nothing is overwritten.
    """

    def __init__(self, cut: TokenCut, source: str | None) -> None:
        self._cut, self._gallery = cut, cut.gallery or cut.create_gallery()
        self._path = Path(source).expanduser().resolve() if source else None
        self._file_version = _get_file_version(self._path)
        self._added: list[Example] = []
        self._lock = threading.Lock()
        target = self._path if self._file_version else "a new file in the current directory"
        self._set_status(f"Examples are saved in {target}.")

    @classmethod
    def create_if_supported(cls, cut: TokenCut, source: str | None) -> "GalleryEditor | None":
        """Return an editor, or None if `cut` has no embeddings to recognise objects by."""
        try:
            return cls(cut, source)
        except SettingsError:
            return None

    def get_status(self) -> JsonObject:
        return self._status

    def add_example(self, class_name: str, example: Detections) -> None:
        with self._lock:
            self._added += self._gallery.add_objects(class_name, example)
            if self._cut.gallery is None:
                self._cut.configure(gallery=self._gallery)
            self._save_gallery(f"Added an example of “{class_name}”.")

    def undo_example(self) -> None:
        """Remove the last example that `add_example` added."""
        with self._lock:
            if not self._added:
                raise TokenCutError("there is no example to undo")
            self._gallery.remove_example(example := self._added.pop())
            self._save_gallery(f"Removed an example of “{example.class_name}”.")

    def _save_gallery(self, change: str) -> None:
        """Save and report the `change`. If saving fails, the change still applies to this run."""
        try:
            is_unchanged = self._file_version and self._file_version == _get_file_version(
                self._path
            )
            path = self._path if self._path and is_unchanged else _create_new_file()
            try:
                self._gallery.save(path)
            except TokenCutError:
                if not is_unchanged:
                    path.unlink()
                raise
            self._path, self._file_version = path, _get_file_version(path)
            message = f"{change} The gallery is saved in {path}, which --gallery loads."
        except TokenCutError as error:
            message = f"{change} The gallery is NOT saved: {error}"
        print_message(message)
        self._set_status(message)

    def _set_status(self, message: str) -> None:
        names = self._gallery.class_names[-_MAX_SUGGESTED_NAMES:]
        self._status = {"message": message, "class_names": names, "can_undo": bool(self._added)}


def _get_file_version(path: Path | None) -> tuple[int, ...] | None:
    """Return values that change whenever `path` does, or None unless it is a writable file."""
    with suppress(OSError):
        if path and path.is_file() and os.access(path, os.W_OK):
            status = path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _create_new_file() -> Path:
    """Create the first of gallery.safetensors, gallery-2.safetensors... that does not exist."""
    for number in count(1):
        path = Path("gallery.safetensors" if number == 1 else f"gallery-{number}.safetensors")
        with translate_write_errors(path), suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return path.resolve()
