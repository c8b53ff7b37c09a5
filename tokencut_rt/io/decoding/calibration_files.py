"""Decoding of a calibration file to nested dicts and lists."""

import io
import json
import re
import zipfile
from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional

if TYPE_CHECKING:
    import cv2

_FILE_STORAGE_PATTERN = re.compile(r"opencv[-_](matrix|storage)|\A%YAML:")
_MAX_SEQUENCE_LENGTH = 64  # longer ones are the detected corners, which are slow to index


def decode_calibration(content: bytes, suffix: str) -> object:
    """Decode JSON, YAML, OpenCV's FileStorage, NumPy arrays, or numbers in plain text."""
    try:
        if suffix in (".npy", ".npz"):
            stored = np.load(io.BytesIO(content))
            return stored.tolist() if isinstance(stored, np.ndarray) else dict(stored)
        file = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace")
        return _parse_text(file.read().strip())
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise TokenCutError(f"cannot be parsed: {error}") from None


def parse_number_list(text: str) -> list[float] | None:
    """Parse numbers that are separated by commas, spaces or brackets. Return None for other text."""
    fields = re.finditer(r"[^\s,;()\[\]]+", re.sub(r"(?m)^#.*", "", text))
    try:
        return [float(field[0]) for field in fields]
    except ValueError:
        return None


def _parse_text(text: str) -> object:
    if not text:
        raise ValueError("the file is empty")
    if (numbers := parse_number_list(text)) is not None:
        return numbers
    if _FILE_STORAGE_PATTERN.search(text):
        return _parse_file_storage(text)
    if text.startswith(("{", "[")):
        return json.loads(text)
    yaml = import_optional("yaml")
    try:
        # BaseLoader keeps scalars as strings; YAML 1.1 would not read 1e-05 as a number. A dump of a
        # topic has a document for each message, of which the last may be truncated.
        documents = yaml.load_all(text, yaml.BaseLoader)
        return next(filter(None, documents), None)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _parse_file_storage(text: str) -> object:
    cv2 = import_optional("cv2")
    storage = cv2.FileStorage()
    try:
        storage.open(text + "\n", cv2.FILE_STORAGE_MEMORY)
        return _convert_node(storage.root())
    except cv2.error as error:
        raise ValueError(" ".join(str(error).partition("error:")[2].split())) from None


def _convert_node(node: "cv2.FileNode") -> object:
    if node.isMap():
        names = node.keys()
        return {name: _convert_node(node.getNode(name)) for name in names}
    if node.isSeq():
        length = min(node.size(), _MAX_SEQUENCE_LENGTH)
        return [_convert_node(node.at(index)) for index in range(length)]
    return node.real() if node.isReal() or node.isInt() else node.string()
