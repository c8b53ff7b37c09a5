"""Selection of a bag's image, depth and calibration topics."""

import posixpath
from collections.abc import Callable
from functools import cache
from pathlib import Path

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.ros import storage, topics
from tokencut_rt.io.ros.images import decode_depth_message, decode_image_message, is_depth
from tokencut_rt.io.ros.messages import CameraMessage
from tokencut_rt.io.ros.pairing import read_frame_id
from tokencut_rt.io.ros.storage import BagStorage
from tokencut_rt.io.ros.video import is_video


class BagTopics:
    """The non-empty camera topics of the bag at `path`."""

    def __init__(self, path: Path, bag_storage: BagStorage) -> None:
        self._path, self._storage = path, bag_storage
        self.get_first_message: Callable[[str], CameraMessage] = cache(
            bag_storage.read_first_message
        )
        types = bag_storage.message_types
        self.image_topics = [name for name in types if types[name] in storage.IMAGE_TYPES]
        self._info_topics = [name for name in types if types[name] == storage.CAMERA_INFO]
        self.static_transform_topics = [
            name for name in types if types[name] == storage.TRANSFORMS and "tf_static" in name
        ]

    def resolve_topic(self, option: str, name: str) -> str:
        """Return the image topic `name`, or else its best transport. `option` is used in errors."""
        for candidate in (name, f"/{name}"):
            if candidate in self.image_topics:
                return candidate
            if names := [n for n in self.image_topics if self._get_base_topic(n) == candidate]:
                return self._select_transport(names)
        raise SettingsError(f"{option} must be one of {self._describe_topics()}, got {name!r}")

    def find_image_topic(self) -> str:
        """Select the image topic, if all other topics are its depth or other transports of it."""
        non_depth = [name for name in self.image_topics if not self._is_depth_topic(name)]
        # A colourised depth image has a colour encoding.
        names = [name for name in non_depth if "depth" not in name.lower()] or non_depth
        names = names or self.image_topics
        if len(set(map(self._get_base_topic, names))) > 1:
            raise SettingsError(f"topic must be one of {self._describe_topics()}")
        return self._select_transport(names)

    def list_depth_topics(self, image_topic: str) -> list[str]:
        """List one transport of each depth topic: the aligned ones first, then the nearest namespaces."""
        image = self.get_first_message(image_topic)
        if image is None or self._is_depth_topic(image_topic):
            return []
        transports: dict[str, list[str]] = {}
        for name in filter(self._is_depth_topic, self.image_topics):
            transports.setdefault(self._get_base_topic(name), []).append(name)
        transports.pop(self._get_base_topic(image_topic), None)

        def rank_topic(name: str) -> tuple[bool, int, bool, int]:
            frame_id = read_frame_id(self.get_first_message(name))
            return (
                topics.is_aligned(image_topic, read_frame_id(image), name, frame_id),
                len(posixpath.commonpath([f"/{name}", f"/{image_topic}"])),
                topics.is_named_aligned(name),
                self._storage.message_counts[name],
            )

        return sorted(
            map(self._select_transport, transports.values()), key=rank_topic, reverse=True
        )

    def find_info_topics(self, image_topic: str, depth_topic: str) -> tuple[str | None, str | None]:
        """Return the `CameraInfo` topics of the image and of the depth.

        The image's defaults to the depth's, and then to the bag's only one.
        """
        names = (
            topics.get_camera_info_topic(self._get_base_topic(t))
            for t in (image_topic, depth_topic)
        )
        image_info, depth_info = (name if name in self._info_topics else None for name in names)
        only_info = self._info_topics[0] if len(self._info_topics) == 1 else None
        return image_info or depth_info or only_info, depth_info

    def _describe_topics(self) -> str:
        return f"the image topics of {self._path} that have frames: {', '.join(self.image_topics)}"

    def _get_base_topic(self, name: str) -> str:
        """Return `name` without its transport. An unknown transport is a child of a known topic."""
        parent = posixpath.dirname(name)
        is_transport = self._storage.message_types[name] != storage.RAW_IMAGE and any(
            topics.get_base_topic(other) == parent for other in self.image_topics
        )
        return parent if is_transport else topics.get_base_topic(name)

    def _is_depth_topic(self, name: str) -> bool:
        """Check the topic's name as well as its encoding, because thermal cameras use depth encodings."""
        first = self.get_first_message(name) if "depth" in name.lower() else None
        return first is not None and is_depth(first)

    def _select_transport(self, names: list[str]) -> str:
        """Select the readable transport with the most messages, preferring the raw one in a tie."""

        def rank_transport(name: str) -> tuple[bool, int, bool]:
            is_raw = self._storage.message_types[name] == storage.RAW_IMAGE
            return is_raw or self._is_readable(name), self._storage.message_counts[name], is_raw

        return names[0] if len(names) == 1 else max(names, key=rank_transport)

    def _is_readable(self, name: str) -> bool:
        """Decode the first message: `record -a` also stores the transports that cannot encode it."""
        first = self.get_first_message(name)
        if first is None or is_video(first):
            return first is not None
        try:
            (decode_depth_message if self._is_depth_topic(name) else decode_image_message)(first)
        except TokenCutError:
            return False
        return True
