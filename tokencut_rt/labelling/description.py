"""The description of a run: everything that its labels depend on, which must match to resume it."""

import json
import os
from dataclasses import fields
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.io.sources.class_directories import list_class_images
from tokencut_rt.models.cache import hash_file
from tokencut_rt.models.gallery_file import read_gallery
from tokencut_rt.runtime.model_loading import load_model
from tokencut_rt.runtime.recognition.example_set import ExampleSet
from tokencut_rt.runtime.settings import PathLike, Settings

_FILE_SETTINGS = ("prior", "roi", "ignore", "background")
_EXCLUDED_SETTINGS = ("threads", "device", "heads", "gallery")


def describe_run(source_root: Path | None, settings: Settings) -> JsonObject:
    """Describe a run by its settings, the digests of its model files and any source directory."""
    model = load_model(settings)
    description = describe_settings(settings) | {"backbone": model.digest}
    if model.detector:
        description["detector"] = model.detector.digest
    description |= _describe_gallery(settings.gallery)
    if settings.precision == "int8":
        description["calibration"] = hash_file(model.get_calibration_path())
    return description | {"folder": str(source_root.resolve())} if source_root else description


def describe_settings(settings: Settings) -> JsonObject:
    """Return `settings` after a JSON round trip, without hardware or gallery, and files as hashes."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    values |= {name: _hash_paths(values[name]) for name in _FILE_SETTINGS}
    values = {name: value for name, value in values.items() if name not in _EXCLUDED_SETTINGS}
    return json.loads(json.dumps(values, default=_to_json_value))


def get_source_directory(description: JsonObject) -> Path | None:
    """Return the directory that image names are relative to, or None if the run has only videos."""
    return Path(description["folder"]) if "folder" in description else None


def list_differences(stored: JsonObject, current: JsonObject) -> list[str]:
    """Describe each `stored` value that differs in `current`.

    A setting that `stored` lacks has its default value, and precision "auto" matches any precision.
    A source directory that no longer exists is taken to have moved, and matches any directory.
    """
    stored = describe_settings(Settings()) | {"gallery": None} | stored
    stored.pop("class_names", None)  # the gallery's digest covers them
    if "auto" in (stored["precision"], current["precision"]):
        del stored["precision"]
    if not os.path.isdir(stored.get("folder", "")):
        stored.pop("folder", None)
    return [f"{name} was {old!r}" for name, old in stored.items() if current.get(name, old) != old]


def _describe_gallery(gallery: PathLike | ExampleSet | None) -> JsonObject:
    """Return the digest and the class names of `gallery`, without running the backbone."""
    if gallery is None:
        return {"gallery": None}
    if not isinstance(gallery, ExampleSet) and (path := Path(gallery).expanduser()).is_dir():
        pairs = [(name, _hash_paths(image)) for name, image in list_class_images(path)]
    else:
        examples = gallery.examples if isinstance(gallery, ExampleSet) else read_gallery(gallery)[1]
        pairs = [
            (item.class_name, xxh3_64_hexdigest(item.descriptor.tobytes())) for item in examples
        ]
    names = list(dict.fromkeys(name for name, _ in pairs))
    return {"gallery": xxh3_64_hexdigest(ascii(pairs).encode()), "class_names": names}


def _hash_paths(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_hash_paths(item) for item in value]
    if isinstance(value, str | os.PathLike) and (path := Path(value).expanduser()).is_file():
        return hash_file(path)
    return value


def _to_json_value(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else np.asarray(value).tolist()
