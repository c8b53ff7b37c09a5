"""The training images, each with a loader of its initial masks."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import numpy as np
import xxhash

from tokencut_rt.api.image_identity import compute_image_identity
from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.samples import ImageSampler, ProgressCallback
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.resolve import open_images
from tokencut_rt.labelling.reader import LabelledImage, is_label_run, read_label_run
from tokencut_rt.models.cache import hash_file
from tokencut_rt.runtime.settings import PathLike, Settings

MaskLoader = Callable[[], tuple[np.ndarray, np.ndarray]]
"""Returns an image's (n, H, W) masks and their confidences."""

_IMAGE_SIZE = 448
_TEACHER_INPUT_SIZE = 400  # the teacher's settings were tuned on images of this size


class TrainingImages:
    """At most `max_count` images of a directory, glob, ROS bag, iterable or label run."""

    def __init__(
        self,
        source: PathLike | Iterable[object],
        topic: str | None,
        max_count: int,
        patch_size: int,
        progress: ProgressCallback,
        pixel_range: tuple[float, float] | None,
    ) -> None:
        self._labelled: list[LabelledImage] = []
        if isinstance(source, str | os.PathLike) and is_label_run(
            directory := Path(source).expanduser()
        ):
            self._labelled = read_label_run(directory)
            source = [item.image for item in self._labelled]
        self._images = (
            open_images(source, topic) if isinstance(source, str | os.PathLike) else list(source)
        )
        self.sampler = ImageSampler(
            self._images, topic, max_count, _IMAGE_SIZE, patch_size, progress, pixel_range
        )
        if not len(self.sampler):
            raise TokenCutError("source contains no image to train on")

    def compute_digest(self) -> str:
        """Return a hash that changes with the content of any sampled image or of any label."""
        digest = xxhash.xxh3_128(str(len(self.sampler)).encode())
        if isinstance(self._images, list):
            for index in sorted(self.sampler.indices):
                digest.update(_hash_image(self._images[index]).encode())
        else:  # a bag is too large to hash
            digest.update(ascii(compute_image_identity(self._images.path)).encode())
        for item in self._labelled:
            digest.update(ascii(item.annotations).encode())
        return digest.hexdigest()

    def iter_with_masks(
        self, settings: Settings, use_cut: bool
    ) -> Iterator[tuple[np.ndarray, MaskLoader | None]]:
        """Yield each RGB image with a loader of its label run's masks or, with `use_cut`, the cut's."""
        with ExitStack() as stack:

            @cache
            def open_teacher() -> TokenCut:
                cut = TokenCut(  # the cut's most accurate settings
                    "default", settings.engine, settings.precision, device=settings.device,
                    threads=settings.threads, backbone="dino-s16+dinov2-small", refine="crf",
                    max_objects=4, size=_TEACHER_INPUT_SIZE,
                )  # fmt: skip
                return stack.enter_context(cut)

            def run_teacher(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                detections = open_teacher()(rgb)
                return detections.masks, detections.confidence

            for index, rgb in self.sampler.iter_indexed():
                if self._labelled:
                    yield rgb, partial(_load_stored_masks, self._labelled[index])
                else:
                    yield rgb, partial(run_teacher, rgb) if use_cut else None


def _hash_image(image: object) -> str:
    if not isinstance(image, str | os.PathLike):
        return ascii(compute_image_identity(to_frame(image)))
    try:
        return hash_file(Path(image).expanduser())
    except (OSError, ValueError):
        return "unreadable"


def _load_stored_masks(item: LabelledImage) -> tuple[np.ndarray, np.ndarray]:
    return item.decode_masks(), item.scores
