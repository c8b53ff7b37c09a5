"""Classification of a source string. All callers use this module for it."""

import enum
import glob
import os
import re
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.redaction import redact_source
from tokencut_rt.io.sources.paths import has_image_suffix, walk_images

BAG_SUFFIXES = (".mcap", ".db3", ".bag", ".bag.active", ".mcap.zstd", ".db3.zstd")
_ENVIRONMENT_VARIABLE = re.compile(r"env:([A-Za-z_]\w*)")
_SCHEME = re.compile(r"[A-Za-z][\w+.-]+(?=://)")
# An element, optional properties, and a link to the next element.
_PIPELINE = re.compile(r"[A-Za-z][\w-]*(\s+[\w:-]+\s*=[^!]*)?\s*!(?![^\s!=]*\.\w+$)")
_DEVICE = re.compile(r"/dev/(?!shm/)[^*?\[]+")


class SourceKind(enum.Enum):
    IMAGE = "image"
    VIDEO = "file"  # any other file, whether it exists or not
    BAG = "bag"
    DIRECTORY = "directory"
    GLOB = "glob"
    CAMERA = "camera"
    URL = "URL"
    PIPELINE = "GStreamer pipeline"


@dataclass(frozen=True)
class Source:
    kind: SourceKind
    location: str = field(repr=False)
    """The path, URL or pipeline to open. It may contain a password, so it must not be printed."""
    name: str
    """The display name, with credentials redacted."""

    @property
    def path(self) -> Path:
        """The file system path. It raises `TokenCutError` for a camera, URL or pipeline."""
        if self.kind in (SourceKind.CAMERA, SourceKind.URL, SourceKind.PIPELINE):
            prefix = "" if self.kind is SourceKind.CAMERA else f"the {self.kind.value} "
            raise TokenCutError(f"{prefix}{self.name} is not a file or a directory: use `live`")
        return Path(self.location)


def classify_source(source: str | os.PathLike[str] | int) -> Source:
    """Classify `source`. An existing path takes precedence over every other interpretation."""
    if isinstance(source, Integral | int):
        return _create_camera_source(str(source))
    text = os.fspath(source)
    if (variable := _ENVIRONMENT_VARIABLE.fullmatch(text)) and not os.path.lexists(text):
        text = os.environ.get(variable[1], "").strip()
        if not text:
            raise SettingsError(f"the environment variable {variable[1]} is not set")
    if os.path.lexists(text):
        return _classify_path(text)
    if scheme := _SCHEME.match(text):
        if scheme[0].lower() == "file":
            return _classify_path(unquote(urlsplit(text).path))
        return Source(SourceKind.URL, scheme[0].lower() + text[scheme.end() :], redact_source(text))
    if isinstance(source, str) and text.isascii() and text.isdecimal():
        return _create_camera_source(text)
    if _DEVICE.fullmatch(text):  # a device that is not connected yet
        return _create_camera_source(text)
    if _PIPELINE.match(text.lstrip()):
        return Source(SourceKind.PIPELINE, text, redact_source(text))
    return _classify_path(os.path.expanduser(text))


def _create_camera_source(device: str) -> Source:
    return Source(SourceKind.CAMERA, device, f"camera {device}")


def _classify_path(path: str) -> Source:
    if os.path.isdir(path):
        kind = SourceKind.BAG if _is_bag_directory(path) else SourceKind.DIRECTORY
    elif os.path.exists(path) and Path(path).is_char_device():
        return _create_camera_source(path)
    elif glob.escape(path) != path and not os.path.lexists(path):
        kind = SourceKind.GLOB
    elif path.lower().endswith(BAG_SUFFIXES):
        kind = SourceKind.BAG
    else:
        kind = SourceKind.IMAGE if has_image_suffix(path) else SourceKind.VIDEO
    return Source(kind, path, redact_source(path))


def _is_bag_directory(directory: str) -> bool:
    """Detect a bag by its files if there are no images: a killed recorder writes no metadata.yaml."""
    try:
        with os.scandir(directory) as entries:
            if not any(entry.name.lower().endswith(BAG_SUFFIXES) for entry in entries):
                return False
    except OSError:
        return False  # the error is reported when the directory is listed
    return os.path.isfile(Path(directory, "metadata.yaml")) or not any(walk_images(Path(directory)))
