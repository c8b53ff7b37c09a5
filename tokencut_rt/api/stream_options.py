"""The keyword arguments of `stream_many` and `stream_async`."""

from typing import TypedDict

from numpy.typing import ArrayLike

from tokencut_rt.api.input_types import IntrinsicsLike
from tokencut_rt.runtime.settings import MaskLike
from tokencut_rt.runtime.structures.prompt import PromptLike


class StreamOptions(TypedDict, total=False):
    """The keyword arguments of `TokenCut.stream`, which documents them. They apply to every source.

    Prompts refer to each source's first frame, and `target_fps` is the rate of each source. The
    `camera_` options apply to the USB cameras among the sources, and the topics to the bags.
    """

    point: ArrayLike | None
    box: ArrayLike | None
    mask: MaskLike | None
    prompt: PromptLike | None
    motion: bool
    target_fps: float | None
    every_frame: bool
    topic: str | None
    depth_topic: str | None
    intrinsics: IntrinsicsLike | None
    metres_per_unit: float | None
    camera_size: tuple[int, int] | None
    camera_fps: float | None
    camera_format: str | None
