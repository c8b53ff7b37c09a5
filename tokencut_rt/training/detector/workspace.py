"""A training run's intermediate files, which bound its memory use and let it resume."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import numpy as np

from tokencut_rt.errors import SettingsError
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.training.detector.provenance import LABEL_MAP_SIZE

log = logging.getLogger(__name__)

FEATURE_SCALE = 1 / 28  # the int8 step of standardised features, which covers 4.5 deviations
_COMMAND = "train"
_CONFIG_FILE = "tokencut-training.json"
_BOOKKEEPING_PATTERN = ".tokencut*"  # the manifest, the lock and a killed run's temporary files
_CHANGE_DESCRIPTIONS = {
    "images": "the images or their labels have changed",
    "model": "the backbone has changed",
    "adapted_from": "the detector to fine-tune has changed",
}


class Workspace:
    """A locked directory of atomically written files. Get one from `lock_workspace`."""

    def __init__(self, outputs: OutputDirectory) -> None:
        self.outputs, self.directory = outputs, outputs.path
        self.is_resumed = bool(set(_list_file_names(self.directory)) - {_CONFIG_FILE})

    def check_config(self, config: Mapping[str, object]) -> None:
        """Record `config`. Raise `SettingsError` if the stored work was made with other values."""
        text = json.dumps(config, sort_keys=True)
        if not self.is_resumed:
            self.outputs.write_text(_CONFIG_FILE, text)
            return
        try:
            stored = dict(json.loads((self.directory / _CONFIG_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            self._refuse_resume(f"{_CONFIG_FILE} is missing or damaged")
        if differences := [
            _CHANGE_DESCRIPTIONS.get(key, f"{key} was {stored.get(key)!r} and is now {value!r}")
            for key, value in json.loads(text).items()
            if stored.get(key) != value
        ]:
            self._refuse_resume(", ".join(differences))

    def __contains__(self, name: str) -> bool:
        return self.has_file(f"{name}.npz")

    def has_file(self, file_name: str) -> bool:
        return (self.directory / file_name).exists() and self.outputs.is_recorded(file_name)

    def save_arrays(self, name: str, **arrays: np.ndarray) -> None:
        with self.outputs.write_atomically(f"{name}.npz") as path, path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]

    def load_arrays(self, name: str, *keys: str) -> list[np.ndarray]:
        with np.load(self.directory / f"{name}.npz") as file:
            return [file[key] for key in keys]

    def map_labels(self, name: str, label_maps: Iterable[np.ndarray]) -> np.ndarray:
        """Return stacked, memory-mapped label maps. `label_maps` is read only if `name` is new."""
        if not self.has_file(file_name := f"{name}.bytes"):
            with self.outputs.write_atomically(file_name) as path, path.open("wb") as file:
                file.writelines(labels.tobytes() for labels in label_maps)
        mapped = np.memmap(self.directory / file_name, np.uint8, "r")
        return np.asarray(mapped).reshape(-1, LABEL_MAP_SIZE, LABEL_MAP_SIZE)

    def clear(self) -> None:
        """Delete the unedited files that `train` wrote, and keep any other."""
        with OutputDirectory(self.directory, _COMMAND) as later_run:
            later_run.remove_stale_files()

    def _refuse_resume(self, reason: str) -> NoReturn:
        raise SettingsError(
            f"{self.directory} holds an unfinished run that this one cannot resume: {reason}. "
            "Repeat that run's arguments, choose another --out, or delete that directory"
        )


@contextmanager
def lock_workspace(directory: Path) -> Iterator[Workspace]:
    """Create or reopen the workspace in `directory`, for this run alone.

    On exit, the directory is removed unless it holds work to resume or a file of the user's.

    Raises:
        TokenCutError: Another run holds the lock, or `directory` is not a workspace.
    """
    with OutputDirectory(directory, _COMMAND) as outputs:
        outputs.check_writable([])
        if (names := _list_file_names(directory)) and _CONFIG_FILE not in names:
            raise SettingsError(
                f"{directory} is not a training workspace, and contains {names[0]}: move it or "
                "change --out"
            )
        outputs.acquire_lock()
        workspace = Workspace(outputs)
        try:
            yield workspace
        finally:
            if _list_file_names(directory) == [_CONFIG_FILE]:
                workspace.clear()
            if _CONFIG_FILE not in (names := _list_file_names(directory)):
                _remove_directory(directory, names)


def _list_file_names(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.glob("*") if not path.match(_BOOKKEEPING_PATTERN))


def _remove_directory(directory: Path, foreign_names: list[str]) -> None:
    if foreign_names:
        log.warning("kept %s, because train did not write %s", directory, ", ".join(foreign_names))
    with suppress(OSError):
        for path in directory.glob(_BOOKKEEPING_PATTERN):
            path.unlink()
        directory.rmdir()


def quantise_features(standardised: np.ndarray) -> np.ndarray:
    return np.rint(standardised / FEATURE_SCALE).clip(-127, 127).astype(np.int8)
