"""Reader for video files, based on PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, TYPE_CHECKING

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.video_codec import SOFTWARE_DECODING, DecoderOptions, VideoDecoder
from tokencut_rt.io.sources import demuxer
from tokencut_rt.io.sources.declared_size import HEADER_BYTES, parse_declared_size
from tokencut_rt.io.sources.demuxer import InputContainer
from tokencut_rt.io.sources.frame_range import ALL_FRAMES, DEFAULT_FPS, FrameRange
from tokencut_rt.io.sources.locations import Source
from tokencut_rt.io.sources.packet_queue import PacketQueue

if TYPE_CHECKING:
    import av

PacketCallback = Callable[[], None] | None

# These formats store packets in decoding order, without presentation timestamps.
_UNTIMED_FORMATS = {"avi", "asf"}
# These formats declare their duration in a header. For others, FFmpeg estimates it.
_DECLARED_DURATION_FORMATS = {"mov", "matroska", "avi", "asf", "flv"}
_AUDIO_TOLERANCE_SECONDS = 0.5  # an audio packet of this duration may not declare it
_DURATION_TOLERANCE_FRAMES = 2.5


def open_file_container(file: IO[bytes]) -> InputContainer:
    """Open `file` with all protocols disabled, so that a playlist in it cannot open other resources."""
    return demuxer.open_container(file, {"protocol_whitelist": "none"})


def read_video(
    source: Source,
    frame_range: FrameRange = ALL_FRAMES,
    options: DecoderOptions = SOFTWARE_DECODING,
) -> Iterator[LazyFrame]:
    """Yield the decodable frames in `frame_range`, and then raise `TokenCutError` if any were missing."""
    context = f"{source.name} cannot be read as a video"
    with translate_ffmpeg_errors(context), source.path.open("rb") as file:
        missing = 0
        if source.path.is_file():  # a pipe has no size
            missing = parse_declared_size(file.read(HEADER_BYTES)) - source.path.stat().st_size
            file.seek(0)
        with open_file_container(file) as container:
            reader = VideoTrackReader(container, source.name, frame_range, options)
            yield from reader.read_and_verify(None, missing)


@contextmanager
def translate_ffmpeg_errors(context: str | None = None) -> Iterator[None]:
    """Convert FFmpeg errors to `TokenCutError`, unchained because they contain the URL."""
    av = import_optional("av", "video")
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        reason = demuxer.describe_error(error)
        raise TokenCutError(f"{context}: {reason}" if context else reason) from None


class VideoTrackReader:
    """Reads the video track of an open container once, with `read_and_verify`."""

    def __init__(
        self,
        container: InputContainer,
        name: str,
        frame_range: FrameRange = ALL_FRAMES,
        options: DecoderOptions = SOFTWARE_DECODING,
    ) -> None:
        if reason := demuxer.describe_missing_video(container):
            raise TokenCutError(f"{name} {reason}")
        self._container = container
        self._name = name
        self._stream = container.streams.best("video")
        self.format = container.format.name.partition(",")[0]
        self._period = 1 / float(self._stream.guessed_rate or DEFAULT_FPS)
        self._frame_range = frame_range
        options = SOFTWARE_DECODING if self.format in _UNTIMED_FORMATS else options
        pixel_aspect = float(self._stream.sample_aspect_ratio or 1)
        self._decoder = VideoDecoder(self._stream.codec_context, options, pixel_aspect)
        self.decoded_count = 0
        self._frame_count = 0  # decoded, damaged and skipped frames
        self._delayed_count = 0  # at least the number of frames inside the decoder
        self._can_skip = self._decoder.has_one_frame_per_packet
        self._has_tested_key_frame = False
        self._damaged_count = 0
        self._start_time: float | None = None
        self._last_time = -float("inf")
        self._end_times: dict[int, float] = {}  # seconds, by stream index

    def read_and_verify(
        self, on_packet: PacketCallback = None, missing_bytes: int = 0
    ) -> Iterator[LazyFrame]:
        """Yield the selected frames, and then raise `TokenCutError` if the file is incomplete.

        `on_packet` is called for each video packet.
        """
        try:
            with translate_ffmpeg_errors():
                yield from self._read_frames(on_packet)
        except TokenCutError as error:
            reason: str | None = str(error)
        else:
            reason = self._describe_damage()
        if missing_bytes > 0 and not self._is_past_range:
            reason = f"the last {missing_bytes:,} bytes are missing"
        if reason:
            summary = f"{self.decoded_count} frames were read; {reason}"
            raise TokenCutError(f"{self._name} is truncated or damaged: {summary}")

    def _read_frames(self, on_packet: PacketCallback) -> Iterator[LazyFrame]:
        queue = PacketQueue()
        for packet in self._container.demux():
            self._update_end_time(packet)
            if packet.stream.index != self._stream.index:
                continue
            if on_packet:
                on_packet()
            if packet.is_keyframe and not self._has_tested_key_frame and self._count_skippable():
                self._can_skip = self._decoder.is_random_access_point(packet)
                self._has_tested_key_frame = True
            queue.append_packet(packet)
            if skipped := queue.pop_skipped_packets(self._count_skippable()):
                self._skip_packets(skipped)
            while (required := queue.pop_required_packet(self._count_skippable())) is not None:
                yield from self._decode_packet(required)
                if self._is_past_range:
                    return

    @property
    def _is_past_range(self) -> bool:
        return self._frame_range.find_next_number(self._frame_count) is None

    def _count_skippable(self) -> int:
        """Return how many frames after those sent to the decoder precede the next selected one."""
        is_unordered = self.format in _UNTIMED_FORMATS and self._stream.codec_context.has_b_frames
        if is_unordered or not (self._can_skip and self.decoded_count):  # frame 0 sets the clock
            return 0
        next_number = self._frame_range.find_next_number(self._frame_count) or 0
        return max(0, next_number - self._frame_count - self._delayed_count)

    def _skip_packets(self, packets: list["av.Packet"]) -> None:
        """Count and time the frames of `packets` and those inside the decoder, and reset it."""
        delayed = self._decoder.decode_packet(None)
        self._decoder.reset()
        self._delayed_count = 0
        self._frame_count += len(delayed) + len(packets)
        for ticks in sorted(item.pts or 0 for item in (*delayed, *packets) if item is not None):
            self._advance_clock(ticks)

    def _decode_packet(self, packet: "av.Packet") -> Iterator[LazyFrame]:
        self._delayed_count += not packet.is_discard
        for frame in self._decoder.decode_packet(packet):
            if frame is None or frame.is_corrupt:
                # A recorded stream may start between key frames, which is not damage.
                if frame or self.decoded_count or packet.is_keyframe or packet.is_corrupt:
                    self._damaged_count += not self._is_past_range
                    self._count_frame()
                continue
            self._can_skip &= not frame.interlaced_frame  # each field may be a separate packet
            self.decoded_count += 1
            number = self._count_frame()
            if frame.key_frame and number <= self._frame_range.start:
                self._damaged_count = 0  # no selected frame depends on an earlier one
            seconds = self._advance_clock(
                frame.dts if self.format in _UNTIMED_FORMATS else frame.pts
            )
            if number in self._frame_range:
                load = partial(self._decoder.convert_frame, frame)
                yield LazyFrame(self._name, seconds, load, number=number)

    def _count_frame(self) -> int:
        """Return the number of the frame that left the decoder."""
        self._delayed_count = max(0, self._delayed_count - 1)
        self._frame_count += 1
        return self._frame_count - 1

    def _advance_clock(self, ticks: int | None) -> float:
        """Return an increasing time, even if timestamps are missing or restart in concatenated files."""
        time = None if ticks is None else float(ticks * self._stream.time_base)
        if self._start_time is None:
            self._start_time = self._last_time = time or 0.0
        elif time is None or time <= self._last_time:
            self._last_time += self._period
        else:
            self._last_time = time
        return self._last_time - self._start_time

    def _update_end_time(self, packet: "av.Packet") -> None:
        ticks = packet.dts if packet.pts is None else packet.pts
        if ticks is not None and packet.time_base:
            end = float((ticks + (packet.duration or 0)) * packet.time_base)
            index = packet.stream.index
            self._end_times[index] = max(end, self._end_times.get(index, end))

    def _describe_damage(self) -> str | None:
        if self._damaged_count:
            return f"{self._damaged_count} could not be decoded"
        if self._is_past_range:
            return None
        if not self.decoded_count:
            return "the video track is empty"
        if self.format not in _DECLARED_DURATION_FORMATS:
            return None
        tolerance = _DURATION_TOLERANCE_FRAMES * self._period
        if (declared := self._get_track_duration()) is not None:
            actual = self._end_times.get(self._stream.index, 0.0)
        else:  # only the container's duration is known, and the audio may be longer
            declared = (self._container.duration or 0) / 1e6
            actual = max(self._end_times.values(), default=0.0)
            if len(self._container.streams) > 1:
                tolerance += _AUDIO_TOLERANCE_SECONDS
        if actual < declared - tolerance:
            return f"the data ends at {actual:.2f} s of {declared:.2f} s"
        return None

    def _get_track_duration(self) -> float | None:
        """Return the duration in seconds that the header declares for the video track, or None."""
        if self.format in ("mov", "avi") and self._stream.duration:
            return float(self._stream.duration * self._stream.time_base)
        try:  # Matroska has only an optional tag
            hours, minutes, seconds = map(float, self._stream.metadata["DURATION"].split(":"))
        except (KeyError, ValueError):
            return None
        return 3600 * hours + 60 * minutes + seconds
