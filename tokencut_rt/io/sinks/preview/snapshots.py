"""The results that pages are showing, kept so that a click refers to the frame under the pointer."""

import io
import secrets
import threading
from collections import deque
from collections.abc import Iterable
from itertools import count
from time import monotonic
from weakref import WeakValueDictionary

from PIL import Image

from tokencut_rt.io.sinks.rendering import render_attention
from tokencut_rt.runtime.structures.drawing import draw_objects
from tokencut_rt.runtime.structures.video_result import LiveDetections

_MAX_IMAGE_SIDE = 1000
_MAX_CLIENTS = 16
_FPS_WINDOW_FRAMES = 30


def _render_overlay(result: LiveDetections) -> Image.Image:
    """Render the objects without tags, which the page adds as text."""
    wireframes = result.placement.project_wireframes() if result.placement else None
    pixels = draw_objects(result.image, result.pixel_masks, result.label_values, (), wireframes)
    return Image.fromarray(pixels)


RENDERERS = {
    "overlay.jpg": _render_overlay,
    "attention.jpg": lambda result: render_attention(result.image, result),
}


def encode_image(image: Image.Image, image_format: str) -> bytes:
    """Encode `image`, reduced by an integer factor to at most `_MAX_IMAGE_SIDE` pixels a side."""
    encoded = io.BytesIO()
    image.reduce(-(-max(image.size) // _MAX_IMAGE_SIDE)).save(encoded, image_format, quality=80)
    return encoded.getvalue()


class Snapshot:
    """One published result. Each of its images is rendered once, when a client first requests it."""

    def __init__(self, result: LiveDetections, key: str, fps: float) -> None:
        self.result, self.key, self.fps = result, key, fps
        self.publish_time = monotonic()
        self._jpegs: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def render_jpeg(self, name: str) -> bytes:
        with self._lock:
            if name not in self._jpegs:
                self._jpegs[name] = encode_image(RENDERERS[name](self.result), "JPEG")
            return self._jpegs[name]


class SnapshotStore:
    """Holds the latest snapshot of a source, and those that its most recent clients have pinned.

    Attributes:
        run_id: A random prefix of the keys, so that a page's key from before a restart matches none.
    """

    def __init__(self) -> None:
        self.run_id = secrets.token_hex(4)
        self.latest: Snapshot | None = None
        self._numbers = count()
        self._capture_times: deque[float] = deque(maxlen=_FPS_WINDOW_FRAMES)
        self._snapshots: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()
        self._pinned_by_client: dict[str, list[Snapshot | None]] = {}
        self._lock = threading.Lock()

    def publish_result(self, result: LiveDetections) -> None:
        times = self._capture_times
        times.append(result.capture_time)
        fps = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else 0
        snapshot = Snapshot(result, f"{self.run_id}-{next(self._numbers)}", fps)
        with self._lock:
            self.latest = self._snapshots[snapshot.key] = snapshot

    def get_snapshot(self, key: str) -> Snapshot | None:
        with self._lock:
            return self._snapshots.get(key)

    def pin_snapshots(self, client_id: str, keys: Iterable[str]) -> Snapshot | None:
        """Replace the pins of `client_id` with `keys` and the latest snapshot, and return that."""
        with self._lock:
            pinned = [self.latest, *map(self._snapshots.get, keys)]
            self._pinned_by_client.pop(client_id, None)
            self._pinned_by_client[client_id] = pinned
            if len(self._pinned_by_client) > _MAX_CLIENTS:
                del self._pinned_by_client[next(iter(self._pinned_by_client))]
            return self.latest
