"""Writer for browser-compatible H.264 MP4 files that are playable while they are being written."""

import logging
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.io.sinks.atomic import AtomicAppender, replace_atomically
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.io.sources.frame_range import DEFAULT_FPS
from tokencut_rt.runtime.structures.frame import Frame

if TYPE_CHECKING:
    import av

log = logging.getLogger(__name__)

_CLOCK_HZ = 90_000
_SMPTE_170M = 6  # FFmpeg's conversion matrix; browsers assume BT.709 if it is not tagged
# The moov box comes first and each frame is a fragment, so a truncated file is playable.
_MUXER_OPTIONS = {"movflags": "empty_moov+frag_every_frame+default_base_moof", "flush_packets": "1"}
# The encoder buffers no frames and emits no B-frames, so each packet lasts until the next.
_ENCODER_OPTIONS = {"preset": "veryfast", "tune": "zerolatency", "crf": "21"}


class VideoWriter:
    """Writes frames to `path`, resized to the size of the first frame.

    On exit, the fragments are remuxed to a regular MP4, whose duration all players can read.
    `outputs` is the parent directory of `path`, if its manifest is to record the file.
    """

    def __init__(self, path: Path, outputs: OutputDirectory | None = None) -> None:
        self.path = path
        self._outputs = outputs
        self._av = import_optional("av", "video")
        self._container: Any = None
        self._last_tick = -1
        self._last_duration = _CLOCK_HZ // DEFAULT_FPS

    def write(self, rgb: np.ndarray, seconds: float) -> None:
        """Append the uint8 (H, W, 3) frame `rgb` at presentation time `seconds`."""
        try:
            if self._container is None:
                self._open_container(rgb.shape[0], rgb.shape[1])
            height, width = self._size_hw
            padding = (0, height % 2), (0, width % 2), (0, 0)
            padded = np.pad(Frame(rgb).to_rgb(self._size_hw), padding, "edge")
            frame = self._av.VideoFrame.from_ndarray(padded, format="rgb24")
            tick = max(round(seconds * _CLOCK_HZ), self._last_tick + 1)
            if self._last_tick >= 0:
                self._last_duration = tick - self._last_tick
            frame.pts = self._last_tick = tick
            frame.time_base = Fraction(1, _CLOCK_HZ)
            self._write_packets(frame)
            self._file.commit()
        except self._av.FFmpegError as error:
            raise TokenCutError(f"cannot write {self.path}: {error.strerror}") from error

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._container is None:
            return
        with closing(self._file):
            with self._container:
                self._write_packets(None)
            self._file.commit()
        try:
            self._merge_fragments()
        except (TokenCutError, self._av.FFmpegError) as error:
            log.warning("%s is playable, but remains a fragmented MP4: %s", self.path, error)

    def _open_container(self, height: int, width: int) -> None:
        self._size_hw = height, width
        outputs, path = self._outputs, self.path
        self._file = outputs.open_appender(path.name) if outputs else AtomicAppender(path)
        self._container = self._av.open(self._file, "w", "mp4", options=_MUXER_OPTIONS)
        self._stream = self._container.add_stream("libx264", options=_ENCODER_OPTIONS)
        codec = self._stream.codec_context
        codec.width = width + width % 2
        codec.height = height + height % 2
        codec.pix_fmt = "yuv420p"
        codec.colorspace = _SMPTE_170M
        codec.time_base = self._stream.time_base = Fraction(1, _CLOCK_HZ)

    def _write_packets(self, frame: "av.VideoFrame | None") -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._last_duration  # only the last packet's is used
            self._container.mux(packet)

    def _merge_fragments(self) -> None:
        options = {"movflags": "+faststart"}
        outputs, path = self._outputs, self.path
        with (
            outputs.write_atomically(path.name)
            if outputs
            else replace_atomically(path) as temporary,
            self._av.open(f"file:{self.path}") as source,
            self._av.open(f"file:{temporary}", "w", "mp4", options=options) as target,
        ):
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    target.mux(packet)
