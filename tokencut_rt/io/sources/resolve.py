"""Resolution of a source string to a `Source`, or to the images that it refers to."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.output_manifest import filter_generated_images
from tokencut_rt.io.sources import paths
from tokencut_rt.io.sources.bags import Bag
from tokencut_rt.io.sources.locations import Source, SourceKind, classify_source
from tokencut_rt.runtime.settings import PathLike


class BagSequence:
    """The frames of all bags that a glob matches. Errors are raised after the last frame."""

    def __init__(self, path: Path, members: list[Path], open_bag: Callable[[Path], Bag]) -> None:
        self.path = path
        self._bags: list[Bag] = []
        self._open_errors: list[str] = []
        for member in members:
            try:
                self._bags.append(open_bag(member))
            except SettingsError:
                raise
            except TokenCutError as error:
                self._open_errors.append(str(error))
        if not self._bags:
            raise TokenCutError("; ".join(self._open_errors))

    def __len__(self) -> int:
        return sum(map(len, self._bags))

    def __iter__(self) -> Iterator[LazyFrame]:
        errors = list(self._open_errors)
        for bag in self._bags:
            try:
                yield from bag
            except TokenCutError as error:
                errors.append(str(error))
        if errors:
            raise TokenCutError("; ".join(errors))


def resolve_source(source: PathLike | int) -> Source:
    """Classify `source`. A glob with exactly one match resolves to that match."""
    resolved = classify_source(source)
    matched = paths.expand_glob(resolved.location) if resolved.kind is SourceKind.GLOB else []
    if len(matched) == 1:
        match = classify_source(matched[0])
        if match.kind is not SourceKind.IMAGE or any(filter_generated_images(matched)):
            return match
    return resolved


def open_images(
    source: PathLike | Source, topic: str | None = None, depth_topic: str | None = None
) -> Bag | BagSequence | list[Path]:
    """Return the images of a file, a directory, a glob or a bag, in order."""
    resolved = source if isinstance(source, Source) else resolve_source(source)
    open_bag = partial(Bag, topic=topic, depth_topic=depth_topic)
    if resolved.kind is SourceKind.BAG:
        return open_bag(resolved.path)
    if resolved.kind is SourceKind.GLOB:
        matched = paths.expand_glob(resolved.location)
        bags = [path for path in matched if classify_source(path).kind is SourceKind.BAG]
        if bags and not any(chain.from_iterable(map(paths.expand_image_path, matched))):
            return BagSequence(resolved.path, bags, open_bag)
    return find_image_files(resolved)


def find_image_files(source: PathLike | Source) -> list[Path]:
    """Return the image files of a directory or a glob, except those that a command wrote.

    An explicitly named file is always returned. If it is missing, reading it fails later.
    """
    resolved = source if isinstance(source, Source) else resolve_source(source)
    if resolved.kind is SourceKind.DIRECTORY:
        root, files = resolved.path, paths.list_images(resolved.path)
    elif resolved.kind is SourceKind.GLOB:
        root = paths.get_glob_root(resolved.location)
        groups = map(paths.expand_image_path, paths.expand_glob(resolved.location))
        files = list(dict.fromkeys(chain.from_iterable(map(paths.sort_paths, groups))))
    else:
        return [resolved.path]
    if not files:
        raise TokenCutError(f"{resolved.name}: no images found")
    if inputs := list(filter_generated_images(files, root)):
        return inputs
    raise TokenCutError(f"{resolved.name}: all images are tokencut outputs; name a file to read it")
