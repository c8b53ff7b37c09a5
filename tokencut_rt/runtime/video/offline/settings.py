"""The settings of motion segmentation in a recording."""

from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Literal, TypedDict

from typing_extensions import Unpack

from tokencut_rt.runtime.settings import (
    PathLike,
    is_positive_integer,
    reject_unknown_settings,
    validate_choice,
    validate_setting,
)
from tokencut_rt.runtime.video.flow.estimators import FlowEstimator
from tokencut_rt.runtime.video.flow.fusion import FUSIONS

_MAX_GAP_FRAMES = 100


class VideoOptions(TypedDict, total=False):
    """The keyword arguments of `TokenCut.video` that control motion segmentation.

    Attributes:
        flow: The source of optical flow. "dis" (default) is OpenCV's DIS at half resolution (a
            quarter with the detector), and "dis-fine" at full resolution.
            It may also be a RAFT- or ARFlow-style ONNX file, a
            directory with a `.flo` file for each frame, or a function from (first RGB frame, second
            RGB frame, frame number) to a float32 (H, W, 2) field in pixels.
        fusion: How the cut combines the appearance and flow similarities: "mean", "min", "max",
            "appearance" or "flow". "auto" uses the mean, and falls back to appearance where that cut
            is weak or empty. Defaults to "auto", and to "mean" under the preset "paper".
        gap: The distance in frames over which flow is measured, from 1 (default) to 100.
        graph: "video" (default) builds one graph for each window, and "frame" one for each frame.
        window: The number of frames in a window. Defaults to 10, and to 90 under the preset "paper".
        margin: The appearance score in [0, 1) below which the cut drops a boundary patch, where 0 is
            the surroundings and 1 is the object's core. A margin of 0 disables trimming. Defaults to
            0.65, and to 0 under the preset "paper".
    """

    flow: FlowEstimator | PathLike
    fusion: Literal["auto", "mean", "min", "max", "appearance", "flow"]
    gap: int
    graph: Literal["video", "frame"]
    window: int
    margin: float


@dataclass(frozen=True)
class VideoSettings:
    """Validated `VideoOptions`."""

    flow: FlowEstimator | PathLike = "dis"
    fusion: str = "auto"
    gap: int = 1
    graph: str = "video"
    window: int = 10
    margin: float = 0.65  # tuned on DAVIS, with leave-one-sequence-out validation

    @classmethod
    def from_preset(cls, preset: str, **overrides: Unpack[VideoOptions]) -> "VideoSettings":
        reject_unknown_settings(overrides, [field.name for field in fields(cls)])
        defaults = cls(fusion="mean", window=90, margin=0) if preset == "paper" else cls()
        return replace(defaults, **overrides)

    def __post_init__(self) -> None:
        validate_choice("fusion", self.fusion, ("auto", *FUSIONS))
        validate_choice("graph", self.graph, ("video", "frame"))
        is_valid = is_positive_integer(self.gap) and self.gap <= _MAX_GAP_FRAMES
        validate_setting("gap", self.gap, is_valid, f"from 1 to {_MAX_GAP_FRAMES} frames")
        is_valid = isinstance(self.margin, Real) and 0 <= self.margin < 1
        validate_setting("margin", self.margin, is_valid, "a number in [0, 1)")
        is_valid = is_positive_integer(self.window)
        validate_setting("window", self.window, is_valid, "a positive number of frames")

    @property
    def window_length(self) -> int:
        return 1 if self.graph == "frame" else self.window
