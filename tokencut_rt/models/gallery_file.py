"""The gallery's file format.

It is a safetensors file with one tensor, `descriptors`, which has a row for each example. The
metadata entry "gallery" is JSON with the format version, the backbone's name, and each example's
class name, source and box. Descriptors do not depend on a detector's weights.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.models.embedding_space import list_embedding_backbones, load_embedding_space
from tokencut_rt.models.format_version import check_format_version

FORMAT_VERSION = 1
MAX_EXAMPLES = 10_000
_MAX_NAME_LENGTH = 200
_MAX_TOKEN_VALUE = 1e3  # layer normalisation keeps real values under the root of the channel count


@dataclass(frozen=True, eq=False)
class Example:
    """One object in a `Gallery`."""

    class_name: str
    source: str | None
    """The file name of its image, or None for an image in memory."""
    xyxy: tuple[int, ...]
    """Its box in that image, in pixels."""
    descriptor: np.ndarray = field(repr=False)

    def __post_init__(self) -> None:
        validate_class_name(self.class_name)


def validate_class_name(name: object) -> None:
    """Raise unless `name` is text that every output format can hold."""
    is_text = isinstance(name, str) and name.strip() and len(name) <= _MAX_NAME_LENGTH
    if not is_text or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in str(name)):
        expected = f"Unicode text of 1 to {_MAX_NAME_LENGTH} characters"
        raise SettingsError(f"class_name must be {expected}, got {name!r:.{_MAX_NAME_LENGTH}}")


def serialise_gallery(backbone: str, examples: Sequence[Example]) -> bytes:
    entries = [{"class": e.class_name, "source": e.source, "xyxy": e.xyxy} for e in examples]
    metadata = {"format": FORMAT_VERSION, "backbone": backbone, "examples": entries}
    rows = np.array([example.descriptor for example in examples], np.float32)
    descriptors = rows.reshape(len(examples), _count_channels(backbone))
    return save({"descriptors": descriptors}, {"gallery": json.dumps(metadata)})


def read_gallery(path: str | os.PathLike[str]) -> tuple[str, list[Example]]:
    """Return the backbone's name and the examples of the gallery file at `path`."""
    try:
        with safe_open(Path(path).expanduser(), "np") as file:
            metadata = json.loads(file.metadata()["gallery"])
            check_format_version(path, metadata["format"], FORMAT_VERSION)
            backbone, entries = metadata["backbone"], metadata["examples"]
            if backbone not in (supported := list_embedding_backbones()):
                raise TokenCutError(
                    f"{path} is a gallery for the backbone {backbone!r}, but this release "
                    f"recognises objects with {', '.join(supported)}: build the gallery again"
                )
            expected_shape = [len(entries), _count_channels(backbone)]
            if (shape := file.get_slice("descriptors").get_shape()) != expected_shape:
                raise ValueError(f"its descriptors have shape {shape}, not {expected_shape}")
            rows = file.get_tensor("descriptors").astype(np.float32)
        if not (abs(rows) < _MAX_TOKEN_VALUE).all() or (rows[:, -COLOUR_BIN_COUNT:] < 0).any():
            raise ValueError("its descriptors are out of range")
        pairs = zip(entries, rows, strict=True)
        return backbone, [
            Example(e["class"], e["source"], tuple(e["xyxy"]), row) for e, row in pairs
        ]
    except OSError as error:
        raise TokenCutError(f"cannot read the gallery {path}: {error}") from error
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise TokenCutError(f"{path} is not a gallery file, or is damaged: {error!r}") from error


def _count_channels(backbone: str) -> int:
    return len(load_embedding_space(backbone).mean) + COLOUR_BIN_COUNT
