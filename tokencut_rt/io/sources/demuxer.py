"""The script that receives a network stream, and writes its video packets to standard output.

It runs as a child process, because PyAV cannot interrupt a blocking read, and a process can be
ended at any time. It imports nothing from this package, so that it starts in a tenth of a second.
"""

import os
import pickle
import sys
import threading
import time
from collections.abc import Generator
from contextlib import closing
from typing import IO, TYPE_CHECKING, TypeAlias, TypedDict

if TYPE_CHECKING:
    import av

InputContainer: TypeAlias = "av.container.InputContainer"

# For these formats, the reported size is a playlist's size or an arbitrary value.
_UNBOUNDED_FORMATS = ("mpjpeg", "hls", "dash")
_TEARDOWN_SECONDS = 0.2  # for a stream that is not stalled to end its RTSP session


class TrackDescription(TypedDict):
    """What a decoder must know before the first packet."""

    codec: str
    attributes: dict[str, object]  # of the codec context
    pixel_aspect: float


PacketRecord: TypeAlias = tuple[bytes, int | None, bool]  # data, pts, is_keyframe
# None says that the URL is a file. A string is the error that ended the stream.
Message: TypeAlias = TrackDescription | PacketRecord | str | None


def open_container(
    source: str | IO[bytes], options: dict[str, str], timeout: float | None = None
) -> InputContainer:
    """Open a URL or a binary file, with FFmpeg format and protocol `options`."""
    import av

    keywords = {}
    if int(av.__version__.partition(".")[0]) < 19:  # older versions reject non-UTF-8 metadata
        keywords["metadata_errors"] = "replace"
    # Passed as `options`, they crash PyAV 17 on formats that discover streams late, such as FLV.
    return av.open(source, "r", container_options=options, timeout=timeout, **keywords)


def describe_error(error: OSError) -> str:
    """Return the cause of an FFmpeg or system error, without the URL that its message contains."""
    import av

    return "no response" if isinstance(error, av.ExitError) else str(error.strerror)


def describe_missing_video(container: InputContainer) -> str | None:
    if not container.streams.video:
        return "has no video track"
    stream = container.streams.best("video")
    is_supported = stream is not None and stream.codec_context is not None
    return None if is_supported else "has video in a format that PyAV cannot decode"


def is_http_file(url: str, container: InputContainer) -> bool:
    if not url.startswith(("http:", "https:")):
        return False
    has_size = (container.size or 0) > 0 and container.format.name not in _UNBOUNDED_FORMATS
    return has_size or bool(container.duration)


def read_messages(
    url: str, options: dict[str, str], timeout: float
) -> Generator[Message, None, None]:
    import av

    try:
        with open_container(url, options, timeout) as container:
            if is_http_file(url, container):
                yield None
            elif reason := describe_missing_video(container):
                yield f"the stream {reason}"
            else:
                yield from _read_track(container, container.streams.best("video"))
    except (OSError, av.FFmpegError) as error:
        yield describe_error(error)


def _read_track(
    container: InputContainer, stream: "av.VideoStream"
) -> Generator[Message, None, None]:
    context = stream.codec_context
    names = "extradata", "width", "height", "pix_fmt", "colorspace", "color_range"
    attributes = {name: value for name in names if (value := getattr(context, name)) is not None}
    aspect = float(stream.sample_aspect_ratio or 1)
    yield TrackDescription(codec=context.name, attributes=attributes, pixel_aspect=aspect)
    for packet in container.demux(stream):
        if packet.has_sidedata("new_extradata"):  # RTMP, after a change of resolution
            attributes = attributes | {"extradata": bytes(packet.get_sidedata("new_extradata"))}
            yield TrackDescription(codec=context.name, attributes=attributes, pixel_aspect=aspect)
        if not packet.is_corrupt:
            yield bytes(packet) if packet.size else b"", packet.pts, packet.is_keyframe


def _exit_on_request() -> None:
    sys.stdin.buffer.read(1)  # returns when the parent writes a byte, or has died
    time.sleep(_TEARDOWN_SECONDS)
    os._exit(0)


def main() -> None:
    sys.path[:], *arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_on_request, daemon=True).start()
    try:
        with closing(read_messages(*arguments)) as messages:
            for message in messages:
                pickle.dump(message, sys.stdout.buffer)
                sys.stdout.buffer.flush()  # raises once the parent has closed the pipe
    except Exception:
        os._exit(1)
    os._exit(0)  # a normal exit would abort, because the other thread holds stdin's lock


if __name__ == "__main__":
    main()
