"""A frame whose pixel conversion is deferred."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.structures.frame import Frame


@dataclass(frozen=True)
class LazyFrame:
    """One frame of a bag, a video or a camera. Its pixels are converted only when `load` is called."""

    name: str
    seconds: float
    """The capture time, from an arbitrary origin. It never decreases within a source."""
    load: Callable[[], Frame | np.ndarray]
    """Returns a `Frame`, or a grey or RGB array of any bit depth. It may raise `TokenCutError`."""
    stamp: float | None = None
    """A ROS header's stamp, in seconds."""
    load_depth: Callable[[], DepthMap | None] | None = None
    """Returns the depth map that is aligned to the frame, or None."""
    number: int | None = None
    """The index in a recording whose reader omits frames. `seconds` then counts from its frame 0."""
