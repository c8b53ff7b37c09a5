"""`Gallery`: the named examples from which objects are recognised."""

from pathlib import Path

from numpy.typing import ArrayLike

from tokencut_rt.api.arguments import read_prompts
from tokencut_rt.api.example_segmenter import ExampleSegmenter
from tokencut_rt.api.input_types import ImageLike
from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.sinks.atomic import replace_atomically
from tokencut_rt.io.sources.class_directories import list_class_images
from tokencut_rt.models.embedding_space import find_embedding_backbone, list_embedding_backbones
from tokencut_rt.models.gallery_file import (
    Example,
    read_gallery,
    serialise_gallery,
    validate_class_name,
)
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.recognition.example_set import ExampleSet
from tokencut_rt.runtime.settings import MaskLike, PathLike
from tokencut_rt.runtime.structures.prompt import PromptLike
from tokencut_rt.runtime.structures.result import Detections

_MAX_SEGMENTERS = 2  # each keeps an engine in memory


class Gallery(ExampleSet):
    """Examples of named classes. A `TokenCut` with a gallery names the objects that match them.

    Create one with `TokenCut.create_gallery`, or read a file with `Gallery.load`. Any thread may add
    and remove examples while a stream runs, and a change applies from the next frame. A gallery
    holds up to 10,000 examples, and stays valid when the detector is retrained.

    Example:
        ```python
        gallery = cut.create_gallery()
        gallery.add_example("bolt", "tray.jpg", point=(210, 140))
        gallery.save("parts.safetensors")
        cut.configure(gallery=gallery)
        print(cut("belt.jpg").class_names)
        ```
    """

    _segmenters: tuple[ExampleSegmenter, ...] = ()  # of each `TokenCut` that took this gallery

    @classmethod
    def load(cls, path: PathLike) -> "Gallery":
        """Read a gallery file. Pass the gallery to a `TokenCut` before adding images to it.

        Args:
            path: A file that `save` or `tokencut gallery` wrote.

        Returns:
            The gallery.

        Raises:
            TokenCutError: The file is unreadable, damaged, or from a newer release.
        """
        return cls(*read_gallery(path))

    def save(self, path: PathLike) -> Path:
        """Write the gallery to a safetensors file, which holds no pixel of its images.

        Args:
            path: The output file, which is replaced atomically. Missing directories are created.

        Returns:
            The path of the written file.

        Raises:
            TokenCutError: `path` cannot be written.
        """
        with replace_atomically(target := Path(path).expanduser()) as temporary_path:
            temporary_path.write_bytes(serialise_gallery(self.backbone, self.examples))
        return target

    def add_example(
        self,
        class_name: str,
        image: ImageLike,
        color: str = "rgb",
        *,
        point: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: MaskLike | None = None,
        prompt: PromptLike | None = None,
    ) -> list[Example]:
        """Add the object of each prompt or, with no prompt, the image's main object.

        It takes one backbone pass. Further prompts on the same image take none.

        Args:
            class_name: The name of the class, which may be new.
            image: A file path, a PIL image, or an array, as for `TokenCut.__call__`.
            color: The channel order of an array, "rgb" or "bgr".
            point: The (x, y) of a pixel on an object, or a list of them.
            box: The (left, top, right, bottom) of an object in pixels, or a list of them.
            mask: The (H, W) mask or mask file of an object, or a list of them.
            prompt: A `Prompt`, which joins several hints about one object, or a list of them.

        Returns:
            The new examples, which `remove_example` accepts.

        Raises:
            TokenCutError: The image is unreadable or shows no object, or a prompt is invalid.
        """
        validate_class_name(class_name)
        objects = self.segment_examples(
            image, color, point=point, box=box, mask=mask, prompt=prompt
        )
        return self.add_objects(class_name, objects)

    def segment_examples(
        self,
        image: ImageLike,
        color: str = "rgb",
        *,
        point: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: MaskLike | None = None,
        prompt: PromptLike | None = None,
    ) -> Detections:
        """Return the objects that `add_example` would take, to inspect and pass to `add_objects`.

        Args:
            image: As for `add_example`.
            color: As for `add_example`.
            point: As for `add_example`.
            box: As for `add_example`.
            mask: As for `add_example`.
            prompt: As for `add_example`.

        Returns:
            At least one object.
        """
        segmenter = next((item for item in self._segmenters if item.is_open), None)
        if segmenter is None:
            raise TokenCutError(
                "this gallery has no open TokenCut to read images with: pass it to one as "
                "`gallery`, or use cut.create_gallery()"
            )
        return segmenter.segment_examples(image, color, read_prompts(point, box, mask, prompt))

    def add_directory(self, directory: PathLike) -> list[Example]:
        """Add the main object of each image in the subdirectories, which name the classes.

        Args:
            directory: A directory with a subdirectory of images for each class.

        Returns:
            The new examples.

        Raises:
            TokenCutError: An image is unreadable or shows no object. Nothing is added then.
        """
        staged = ExampleSet(self.backbone)
        for class_name, path in list_class_images(Path(directory).expanduser()):
            staged.add_objects(class_name, self.segment_examples(path))
        self.insert_examples(staged.examples)
        return staged.examples

    def attach_segmenter(self, segmenter: ExampleSegmenter) -> None:
        """Read example images with `segmenter` from now on, and with earlier ones once it closes."""
        earlier = (item for item in self._segmenters if item.is_open and item is not segmenter)
        self._segmenters = (segmenter, *earlier)[:_MAX_SEGMENTERS]


def open_gallery(
    source: PathLike | ExampleSet | None, model: Model, segmenter: ExampleSegmenter | None
) -> Gallery:
    """Return the gallery of a file or a directory, `source` itself, or an empty one for None."""
    backbone = find_embedding_backbone(model)
    if not (backbone and segmenter):
        raise SettingsError(
            f"a gallery requires a detector that reads {' or '.join(list_embedding_backbones())}, "
            f"as preset='objects' has; got {'a detector' if segmenter else 'the cut'} with "
            f"backbone={model.name!r}"
        )
    gallery, directory = Gallery(backbone), None
    if isinstance(source, ExampleSet):
        gallery = (
            source if isinstance(source, Gallery) else Gallery(source.backbone, source.examples)
        )
    elif source is not None and Path(source).expanduser().is_dir():
        directory = source
    elif source is not None:
        gallery = Gallery.load(source)
    if gallery.backbone != backbone:
        raise SettingsError(f"gallery is for the backbone {gallery.backbone}, got {model.name!r}")
    gallery.attach_segmenter(segmenter)
    if directory:
        gallery.add_directory(directory)
        gallery.warn_of_confusable_classes()
    return gallery
