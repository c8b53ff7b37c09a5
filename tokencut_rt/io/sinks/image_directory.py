"""Writer for the output images of `tokencut detect`, with collision-free file names."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tokencut_rt.io.sinks import rendering
from tokencut_rt.io.sinks.outputs import OutputDirectory, normalise_name
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.structures.source_image import SourceImage

_MAP_RENDERERS = {
    "mask": rendering.render_mask,
    "labels": rendering.render_labels,
    "attention": rendering.render_attention,
    "prior": rendering.render_prior,
}
_OBJECT_KINDS = ("cutout", "crop")
OUTPUT_KINDS = ("overlay", *_MAP_RENDERERS, *_OBJECT_KINDS)
_SUFFIX = re.compile(r"_(overlay\.jpg|(mask|labels|attention|prior|(cutout|crop)(_\d+)?)\.png)$")


class ImageDirectoryWriter:
    """Writes output images in a tree that mirrors the inputs below their common ancestor.

    `files` are image files. The images of `bags` are named as if each bag were a directory. If
    `max_objects` exceeds 1, per-object images are numbered.
    """

    def __init__(
        self,
        outputs: OutputDirectory,
        kinds: Sequence[str],
        files: Sequence[Path],
        bags: Sequence[Path],
        max_objects: int,
    ) -> None:
        self._outputs = outputs
        self._kinds = kinds
        self._max_objects = max_objects
        parents = [Path(os.path.abspath(path)).parent for path in (*files, *bags)]
        self._root = os.path.commonpath(parents)
        # Reserve the stem of every input whose name matches an output name.
        inputs = (normalise_name(os.path.realpath(path)) for path in files)
        self._reserved = {_SUFFIX.sub("", path) for path in inputs if _SUFFIX.search(path)}
        sources = dict.fromkeys(map(os.path.abspath, files))
        self._stems = {source: self._reserve_stem(source) for source in sources}
        file_names = chain.from_iterable(map(self._list_names, self._stems.values()))
        outputs.check_writable(chain(file_names, *map(self._list_bag_outputs, bags)))

    def save_result(
        self, load_source: Callable[[], SourceImage], result: Detections, name: str
    ) -> None:
        """Write the outputs of the image called `name`, which is loaded only if they show it."""
        stem = self._stems.get(os.path.abspath(name)) or self._reserve_stem(name)
        for kind in self._kinds:
            if render := _MAP_RENDERERS.get(kind):
                self._write_image(_format_name(stem, kind), render(None, result))
        if set(self._kinds) <= set(_MAP_RENDERERS):
            return
        source = load_source()
        if "overlay" in self._kinds:
            overlay = rendering.render_overlay(to_frame(source.pixels).to_rgb(), result)
            self._write_image(_format_name(stem, "overlay"), overlay, source)
        if kinds := [kind for kind in self._kinds if kind in _OBJECT_KINDS]:
            self._write_objects(stem, kinds, source, result)

    def _write_objects(
        self, stem: str, kinds: list[str], source: SourceImage, result: Detections
    ) -> None:
        for index in range(1 if self._max_objects == 1 else len(result)):
            for kind, image in rendering.render_cutouts(source, result, index, kinds):
                self._write_image(self._format_object_name(stem, kind, index), image, source)
        for kind in kinds:
            for name in self._outputs.list_stale_files(f"{stem}_{kind}"):
                if _SUFFIX.fullmatch(name[len(stem) :]):
                    self._outputs.remove_file(name)

    def _write_image(
        self, name: str, image: Image.Image, source: SourceImage | None = None
    ) -> None:
        """Write `image`, in the colour space of `source` if it shows that image."""
        chunks, profile = PngInfo(), source and source.icc_profile
        for chunk in source.png_chunks if source else ():
            chunks.add(*chunk)
        with self._outputs.write_atomically(name) as temporary:
            image.save(temporary, quality=92, compress_level=1, icc_profile=profile, pnginfo=chunks)

    def _reserve_stem(self, source: str) -> str:
        base_stem = Path(os.path.relpath(source, self._root)).with_suffix("").as_posix()
        for number in count(1):
            stem = f"{base_stem}_{number}" if number > 1 else base_stem
            path = self._outputs.path / stem
            identity = normalise_name(os.path.join(os.path.realpath(path.parent), path.name))
            if identity not in self._reserved:
                break
        self._reserved.add(identity)
        return stem

    def _list_names(self, stem: str) -> Iterator[str]:
        for kind in self._kinds:
            if kind not in _OBJECT_KINDS:
                yield _format_name(stem, kind)
            else:
                for index in range(self._max_objects):
                    yield self._format_object_name(stem, kind, index)

    def _format_object_name(self, stem: str, kind: str, index: int) -> str:
        return _format_name(stem, f"{kind}_{index + 1}" if self._max_objects > 1 else kind)

    def _list_bag_outputs(self, bag: Path) -> Iterator[str]:
        """Yield every existing file that could collide, since the frame names are not yet known."""
        directory = self._outputs.path
        for path in (directory / os.path.relpath(bag, self._root)).rglob("*"):
            if (suffix := _SUFFIX.search(path.name)) and suffix[1].startswith(tuple(self._kinds)):
                yield path.relative_to(directory).as_posix()


def is_output_image(directory: Path, path: Path) -> bool:
    """Return whether `path` has the name of an output image and is inside `directory`."""
    return bool(_SUFFIX.search(path.name)) and path.resolve().is_relative_to(directory.resolve())


def _format_name(stem: str, kind: str) -> str:
    return f"{stem}_{kind}.jpg" if kind == "overlay" else f"{stem}_{kind}.png"
