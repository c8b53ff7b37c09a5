"""What the page controls. The server's threads call these members."""

from typing import Protocol

from tokencut_rt.runtime.structures.region import Region
from tokencut_rt.runtime.structures.result import Detections, JsonObject


class StreamControls(Protocol):
    """The members of one source's `Follow`."""

    @property
    def region(self) -> Region: ...
    def choose(self, *, point: tuple[int, int]) -> None: ...
    def set_roi(self, roi: tuple[int, ...] | None) -> None: ...
    def clear(self) -> None: ...


class GalleryControls(Protocol):
    """The gallery that all sources share. Its status has "message", "class_names" and "can_undo"."""

    def get_status(self) -> JsonObject: ...
    def add_example(self, class_name: str, example: Detections) -> None: ...
    def undo_example(self) -> None: ...
