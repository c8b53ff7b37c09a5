"""Decoding of a topic whose messages are images, or packets of a video codec such as H.264."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.io.decoding.video_frames import to_display_array
from tokencut_rt.io.ros.images import DecodedImage, decode_image_message
from tokencut_rt.io.ros.messages import ImageMessage

if TYPE_CHECKING:
    import av

Tag = TypeVar("Tag")
ImageLoader = Callable[[], DecodedImage]

# Messages name a codec ("h264") or its encoder ("libx264", "hevc_nvenc").
_DECODERS = {r"[hx]\.?264": "h264", r"[hx]\.?265|hevc": "hevc", "vp9": "vp9", "av1": "libdav1d"}
_MAX_DELAY_PACKETS = 64  # well above the 16-frame reordering limit of H.264 and H.265


class TopicDecoder(Generic[Tag]):
    """Returns each image with the tag of its message, in display order.

    An image is returned as a function that converts it, so that a dropped image is never converted.
    """

    def __init__(self) -> None:
        self._codec: av.VideoCodecContext | None = None
        self._tags: dict[int, Tag] = {}
        self._packet_count = 0

    def decode_message(self, message: ImageMessage, tag: Tag) -> list[tuple[Tag, ImageLoader]]:
        """Return the images that `message` completes. A video has none before its first key frame."""
        name = _get_decoder_name(message)
        if name is None:
            return [(tag, partial(decode_image_message, message))]
        av = import_optional("av", "video")
        if self._codec is None or self._codec.name != name:
            try:
                self._codec = av.CodecContext.create(name, "r")
            except ValueError as error:
                raise TokenCutError(f"this build of PyAV has no {name} decoder") from error
            self._codec.thread_type = "SLICE"  # frame threading would delay the output
        if not len(message.data):  # an empty packet would end the stream
            return []
        packet = av.Packet(len(message.data))  # FFmpeg allocates the padding that it requires
        packet.update(message.data)
        packet.pts = self._packet_count
        self._tags[self._packet_count] = tag
        self._tags.pop(self._packet_count - _MAX_DELAY_PACKETS, None)
        self._packet_count += 1
        return self._decode_packet(packet)

    def flush(self) -> list[tuple[Tag, ImageLoader]]:
        """Return the images that are buffered in the decoder at the end of the topic."""
        return self._decode_packet(None)

    def _decode_packet(self, packet: "av.Packet | None") -> list[tuple[Tag, ImageLoader]]:
        try:
            frames = self._codec.decode(packet) if self._codec else []
        except import_optional("av", "video").FFmpegError:  # resume at the next key frame
            return []
        tagged = (frame for frame in frames if frame.pts in self._tags)
        return [(self._tags[frame.pts], partial(_convert_frame, frame)) for frame in tagged]


def is_video(message: ImageMessage) -> bool:
    return _get_decoder_name(message) is not None


def _get_decoder_name(message: ImageMessage) -> str | None:
    text = message.format if hasattr(message, "format") else message.encoding
    matches = (name for pattern, name in _DECODERS.items() if re.search(pattern, text.lower()))
    return next(matches, None)


def _convert_frame(frame: "av.VideoFrame") -> DecodedImage:
    if frame.is_corrupt:
        raise TokenCutError("the video frame is damaged")
    return to_display_array(frame)
