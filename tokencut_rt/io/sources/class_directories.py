"""Directories that have a subdirectory of images for each class."""

import logging
import unicodedata
from pathlib import Path

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sources.paths import get_natural_sort_key, is_image_name, list_images
from tokencut_rt.models.gallery_file import validate_class_name
from tokencut_rt.runtime.recognition.example_set import validate_example_count

log = logging.getLogger(__name__)
_LABEL_RUN_FILE = "journal.sqlite"


def list_class_images(directory: Path) -> list[tuple[str, Path]]:
    """Return the class name and the path of each image, in natural order. Hidden files are skipped."""
    if (directory / _LABEL_RUN_FILE).is_file():
        raise TokenCutError(
            f"{directory} is a label run: make a gallery file of it with "
            f"`tokencut gallery {directory} --out gallery.safetensors`"
        )
    try:
        entries = sorted(directory.glob("[!.]*"), key=lambda path: get_natural_sort_key(path.name))
        classes = {path: list_images(path) for path in entries if path.is_dir()}
    except OSError as error:
        raise TokenCutError(f"{directory}: {error.strerror}") from error
    if not any(classes.values()):
        raise TokenCutError(
            f"{directory} must have a subdirectory of images for each class, such as "
            f"{directory / 'bolt' / '1.jpg'}, but has none"
        )
    if loose := [path for path in entries if is_image_name(path.name) and path not in classes]:
        log.warning("%d images, such as %s, are in no class's subdirectory", len(loose), loose[0])
    pairs = []
    for path, images in classes.items():
        name = unicodedata.normalize("NFC", path.name)  # macOS stores accents decomposed
        if images:
            validate_class_name(name)
        else:
            log.warning("%s has no image, so the gallery has no such class", path)
        pairs += [(name, image) for image in images]
    validate_example_count(len(pairs))
    return pairs
