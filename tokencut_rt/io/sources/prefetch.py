"""Decoding of images on worker threads, ahead of the pipeline."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sources.images import decode_file, get_image_name, is_path
from tokencut_rt.runtime.pipelines.overlap import map_in_order

Item = TypeVar("Item")
T = TypeVar("T")


def prefetch_images(load: Callable[[Item], T], images: Iterable[Item], workers: int) -> Iterator[T]:
    """Yield `load(image)` in order. Files and lazy frames load on `workers` threads, others inline.

    If iterating `images` raises, the preceding images are yielded first.
    """
    return map_in_order(load, images, workers, runs_inline=lambda image: not get_image_name(image))


def preload_image(image: object) -> object:
    """Decode a file or a lazy frame now, into a lazy frame that returns the pixels or the error.

    The pixels are not scaled to 8 bits yet, because a stream's scaler needs its frames in order.
    """
    if is_path(image):
        image = LazyFrame(get_image_name(image) or "", 0, partial(decode_file, image))
    if not isinstance(image, LazyFrame):
        return image
    load = _call_and_cache(image.load)
    return replace(
        image, load=load, load_depth=image.load_depth and _call_and_cache(image.load_depth)
    )


def _call_and_cache(load: Callable[[], T]) -> Callable[[], T]:
    outcome: Future[T] = Future()
    try:
        outcome.set_result(load())
    except TokenCutError as error:
        outcome.set_exception(error)
    return outcome.result
