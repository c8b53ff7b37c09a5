"""Discovery of image files in a directory tree or by a glob pattern."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokencut_rt.errors import TokenCutError

IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp",
    ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".hif",
})  # fmt: skip


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares digit sequences numerically, so that 2 precedes 10."""
    tokens = re.split(r"(\d+)", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and has_image_suffix(name)


def walk_images(directory: Path) -> Iterator[Path]:
    """Yield the images under `directory` lazily and unsorted, skipping hidden and other files.

    An unreadable subdirectory or a broken link is yielded like an image. Reading it then fails with
    the cause, which is reported like any unreadable file while the run continues.
    """
    try:
        yield from _walk_directory(directory, frozenset())
    except OSError as error:
        raise TokenCutError(f"{directory}: {error.strerror}") from error


def list_images(directory: Path) -> list[Path]:
    return sort_paths(walk_images(directory))


def sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths` in natural order, with a directory's files before its subdirectories."""
    key = get_natural_sort_key
    return sorted(paths, key=lambda path: (list(map(key, path.parent.parts)), key(path.name)))


def get_glob_root(pattern: str) -> Path:
    """Return the deepest existing parent of `pattern`. Its name may contain literal brackets."""
    return next((parent for parent in Path(pattern).parents if os.path.isdir(parent)), Path())


def expand_glob(pattern: str) -> list[Path]:
    """Return the paths that match `pattern`, in natural order."""
    root = get_glob_root(pattern)
    relative_pattern = Path(pattern).relative_to(root)
    names = glob.glob(os.path.join(glob.escape(str(root)), relative_pattern), recursive=True)
    return [Path(name) for name in sorted(names, key=get_natural_sort_key)]


def expand_image_path(path: Path) -> Iterator[Path]:
    """Yield `path` if it is an image, or the images under it if it is a directory."""
    return _walk_entry(path, frozenset())


def _walk_directory(directory: Path, ancestors: frozenset[str]) -> Iterator[Path]:
    if (real := os.path.realpath(directory)) in ancestors:  # a symbolic link cycle
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.is_file(follow_symlinks=False):
                yield from _walk_entry(directory / entry.name, ancestors | {real})
            elif has_image_suffix(entry.name):  # the fast path, without a system call
                yield directory / entry.name


def _walk_entry(path: Path, ancestors: frozenset[str]) -> Iterator[Path]:
    if os.path.isdir(path):
        try:
            yield from _walk_directory(path, ancestors)
        except OSError:
            yield path
    elif os.path.isfile(path):  # reading a pipe or a socket could block forever
        if is_image_name(path.name):
            yield path
    elif not os.path.exists(path) and (is_image_name(path.name) or not path.suffix):
        yield path  # a broken link; without a suffix, its target was probably a directory
