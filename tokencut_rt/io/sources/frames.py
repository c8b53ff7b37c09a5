"""Loading of a stream's frames with consistent pixel scaling, skipping unreadable frames."""

import logging
from typing import NamedTuple

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.scaling import PixelRange, PixelScaler
from tokencut_rt.io.sources.images import get_image_name, to_frame
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.result import add_error_source

log = logging.getLogger(__name__)

_MAX_REPORTED_ERRORS = 10  # further errors are only counted
_MAX_INITIAL_BAD_FRAMES = 100  # with no readable frame yet; ends an unbounded source


class LoadedFrame(NamedTuple):
    frame: Frame
    stamp: float | None
    depth: DepthMap | None


class FrameLoader:
    """Loads the images of a stream, and records the errors.

    If `live`, each error is also logged immediately, because the stream may never end.
    """

    def __init__(self, color: str, pixel_range: PixelRange | None, live: bool = False) -> None:
        self._color = color
        self._scaler = PixelScaler(pixel_range)
        self._is_live = live
        self._has_frame = False
        self._failure_count = 0
        self._reasons: list[str] = []

    def load_frame(self, image: object, index: int) -> LoadedFrame | None:
        """Load `image`, or record the error and return None if it is unreadable."""
        lazy = image if isinstance(image, LazyFrame) else None
        try:
            frame = to_frame(image, self._color, self._scaler)
            depth = lazy.load_depth() if lazy and lazy.load_depth else None
        except SettingsError:
            raise
        except TokenCutError as error:
            self._record_error(add_error_source(get_image_name(image) or f"frame {index}", error))
            return None
        self._has_frame = True
        return LoadedFrame(frame, lazy.stamp if lazy else None, depth)

    def raise_errors(self, source_error: object = None) -> None:
        """Raise the recorded errors, if any, after `source_error`, which ended the source early."""
        errors = [str(source_error)] if source_error else []
        if self._failure_count:
            errors.append(f"skipped {self._failure_count} frame(s): {'; '.join(self._reasons)}")
        if errors:
            raise TokenCutError("; ".join(errors)) from None

    def _record_error(self, error: TokenCutError) -> None:
        self._failure_count += 1
        if self._failure_count <= _MAX_REPORTED_ERRORS:
            self._reasons.append(str(error))
            if self._is_live:
                log.warning("%s; skipping the frame", error)
        if self._is_live and not self._has_frame and self._failure_count >= _MAX_INITIAL_BAD_FRAMES:
            self.raise_errors()
