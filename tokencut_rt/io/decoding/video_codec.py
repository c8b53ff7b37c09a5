"""Decoding of video packets: in software, or faster where that gives the same pixels."""

import logging
import os
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tokencut_rt.errors import import_optional
from tokencut_rt.io.decoding.video_frames import to_display_array

if TYPE_CHECKING:
    import av

log = logging.getLogger(__name__)

CodecContext: TypeAlias = "av.VideoCodecContext"
DecodedFrames: TypeAlias = "list[av.VideoFrame | None]"  # None for a packet that failed

HARDWARE_VARIABLE = "TOKENCUT_HARDWARE_DECODING"  # "0" disables it
# In these codecs, every packet gives one frame. VP8, for example, has packets that give none.
_COUNTABLE_CODECS = {"h264", "hevc", "mpeg2video", "mpeg4", "vp9", "av1"}
_BIT_EXACT_CODECS = {"h264", "hevc", "vp9"}  # their standards fix every decoded value
_MIN_ACCELERATED_PIXELS = 1280 * 720  # one thread decodes a smaller frame in about a millisecond
_MAX_THREADS = 16  # FFmpeg's recommended limit
_MAX_HISTORY_PACKETS = 1000


@dataclass(frozen=True)
class DecoderOptions:
    thread_count: int = 1
    """The frames to decode at once. Each one after the first delays the output by a frame."""
    gpu_index: int | None = None
    """The GPU whose video decoder to use, if it has one."""


SOFTWARE_DECODING = DecoderOptions()


class VideoDecoder:
    """Decodes with `context`, or with a hardware or frame-threaded decoder that matches it.

    The faster decoder must reproduce the first key frame exactly. At its first error, `context`
    takes over from the last key frame, so that damaged video also gives the same frames.
    """

    def __init__(self, context: CodecContext, options: DecoderOptions, pixel_aspect: float) -> None:
        context.thread_type = "SLICE"  # frame threading would delay the output
        self._av = import_optional("av", "video")
        self._context, self._options, self._pixel_aspect = context, options, pixel_aspect
        is_large = context.width * context.height >= _MIN_ACCELERATED_PIXELS
        is_exact = context.codec.canonical_name in _BIT_EXACT_CODECS
        self._can_accelerate = is_large and is_exact and options != SOFTWARE_DECODING
        self._fast_context: CodecContext | None = None
        self._first_frame: av.VideoFrame | None = None  # it has the container's display matrix
        self._history: deque[av.Packet] = deque(maxlen=_MAX_HISTORY_PACKETS)
        self._last_pts: int | None = None

    @property
    def has_one_frame_per_packet(self) -> bool:
        codec = self._context.codec
        return codec.intra_only or codec.canonical_name in _COUNTABLE_CODECS

    def is_random_access_point(self, packet: "av.Packet") -> bool:
        """Return whether decoding can start at the key `packet`. With intra refresh, it cannot."""
        if self._context.codec.intra_only:
            return True
        frame = self._decode_key_frame(self._create_context(1), packet)
        return frame is not None and frame.key_frame

    def decode_packet(self, packet: "av.Packet | None") -> DecodedFrames:
        """Return the frames that `packet` completes. None, or an empty packet, drains the decoder."""
        if self._can_accelerate and packet is not None and packet.is_keyframe:
            self._can_accelerate = False
            self._fast_context = self._select_fast_context(packet)
        if self._fast_context is not None:
            return self._decode_fast(self._fast_context, packet)
        frames = self._decode_in_software(packet)
        self._can_accelerate &= all(frame is None for frame in frames)
        return frames

    def reset(self) -> None:
        """Prepare to continue at a key frame, after the decoder was drained."""
        (self._fast_context or self._context).flush_buffers()
        self._history.clear()

    def convert_frame(self, frame: "av.VideoFrame") -> np.ndarray:
        """Convert a decoded `frame` as `to_display_array` does. It is thread-safe."""
        if self._first_frame is not None and frame.format.name == "nv12":
            # FFmpeg interpolates the chroma of a hardware decoder's NV12 differently.
            frame = frame.reformat(format=self._first_frame.format)
        return to_display_array(frame, self._pixel_aspect, self._first_frame)

    def _decode_in_software(self, packet: "av.Packet | None") -> DecodedFrames:
        with suppress(self._av.FFmpegError):
            if packet is None or not packet.is_corrupt:
                return self._context.decode(packet)
        return [None]

    def _decode_fast(self, context: CodecContext, packet: "av.Packet | None") -> DecodedFrames:
        is_draining = packet is None or not packet.size
        self._history.extend([] if is_draining else [packet])
        with suppress(self._av.FFmpegError):
            frames = [None] if packet is not None and packet.is_corrupt else context.decode(packet)
            if not any(f is None or f.is_corrupt or f.pts is None for f in frames):
                self._trim_history(frames)
                return frames
        log.info("the accelerated video decoder failed; continuing in software")
        self._fast_context, history, last_pts = None, list(self._history), self._last_pts
        self._history.clear()
        replayed = [f for p in history + [None] * is_draining for f in self._decode_in_software(p)]
        returned = [i for i, f in enumerate(replayed, 1) if f is not None and f.pts == last_pts]
        return replayed[max(returned, default=0) :]

    def _trim_history(self, frames: "list[av.VideoFrame]") -> None:
        """Keep the packets from the newest key frame that the decoder has returned."""
        for frame in frames:
            self._last_pts = frame.pts
            if frame.key_frame and any(packet.pts == frame.pts for packet in self._history):
                while self._history[0].pts != frame.pts:
                    self._history.popleft()

    def _select_fast_context(self, packet: "av.Packet") -> "CodecContext | None":
        self._first_frame = self._decode_key_frame(self._context, packet)
        if self._first_frame is None or packet.pts is None:
            return None
        expected, options = self.convert_frame(self._first_frame), self._options
        candidates: list[tuple[int, int | None]] = []
        has_nvdec = "cuda" in self._av.codec.hwaccel.hwdevices_available()
        if has_nvdec and options.gpu_index is not None and os.environ.get(HARDWARE_VARIABLE) != "0":
            candidates.append((1, options.gpu_index))
        if options.thread_count > 1:
            candidates.append((min(_MAX_THREADS, options.thread_count), None))
        for thread_count, gpu_index in candidates:
            with suppress(self._av.FFmpegError):  # there is no driver, or it has no video decoder
                context = self._create_context(thread_count, gpu_index)
                frame = self._decode_key_frame(context, packet)
                if frame is not None and np.array_equal(self.convert_frame(frame), expected):
                    return context
        return None

    def _create_context(self, thread_count: int, gpu_index: int | None = None) -> CodecContext:
        hardware = None
        if gpu_index is not None:
            hardware = self._av.codec.hwaccel.HWAccel("cuda", str(gpu_index), False)
        context = self._av.CodecContext.create(self._context.name, "r", hardware)
        context.extradata = self._context.extradata
        context.thread_type, context.thread_count = "FRAME", thread_count
        if thread_count > 1:
            # PyAV holds the GIL while it frees a context, which deadlocks with a frame thread that
            # logs through Python. `flush_buffers` waits for those threads without the GIL.
            weakref.finalize(self, context.flush_buffers).atexit = False
        return context

    def _decode_key_frame(
        self, context: CodecContext, packet: "av.Packet"
    ) -> "av.VideoFrame | None":
        """Decode `packet` alone, and reset `context`. Return None if that fails."""
        frames = []
        with suppress(self._av.FFmpegError):
            frames = [*context.decode(packet), *context.decode(None)]
        context.flush_buffers()
        return next((frame for frame in frames if not frame.is_corrupt), None)
