"""Readers for streams and files at URLs."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from time import monotonic

from tokencut_rt.errors import SettingsError, TokenCutError, import_optional
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.video_codec import DecoderOptions, VideoDecoder
from tokencut_rt.io.redaction import redact_text
from tokencut_rt.io.sources import demuxer, video_reader
from tokencut_rt.io.sources.connection import (
    Connection,
    FrameGenerator,
    Timeouts,
    replay_in_real_time,
)
from tokencut_rt.io.sources.demuxer import InputContainer
from tokencut_rt.io.sources.demuxer_process import receive_messages
from tokencut_rt.io.sources.frame_range import FrameRange
from tokencut_rt.io.sources.locations import Source
from tokencut_rt.io.sources.video_reader import PacketCallback, VideoTrackReader

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "srt", "udp", "tcp")
_CHUNK_BYTES = 1 << 20


def check_scheme(source: Source) -> None:
    if _get_scheme(source) not in SCHEMES:
        raise SettingsError(f"{source.name}: the scheme must be one of {', '.join(SCHEMES)}")


def stream_url(source: Source, options: DecoderOptions, connection: Connection) -> FrameGenerator:
    """Yield the frames of a stream as they arrive, or those of a file at its native rate."""
    av = import_optional("av", "video")
    messages = receive_messages(source.location, _get_format_options(source), connection)
    with closing(messages):
        for message in messages:
            connection.record_activity()
            if message is None:
                break
            if isinstance(message, str):
                raise TokenCutError(message)
            if isinstance(message, dict):
                context = av.CodecContext.create(message["codec"], "r")
                for name, value in message["attributes"].items():
                    setattr(context, name, value)
                decoder = VideoDecoder(context, options, message["pixel_aspect"])
                continue
            data, pts, is_keyframe = message
            packet = av.Packet(len(data))  # FFmpeg allocates the padding that it requires
            packet.update(data)
            packet.pts, packet.is_keyframe = pts, is_keyframe
            for frame in decoder.decode_packet(packet if data else None):
                if frame is not None and not frame.is_corrupt:
                    yield LazyFrame(source.name, monotonic(), partial(decoder.convert_frame, frame))
        else:
            return
    with _open_url(source, connection.timeouts) as container:
        create_reader = partial(VideoTrackReader, name=source.name, options=options)
        frames = _read_file(
            source, container, create_reader, connection.timeouts, connection.record_activity
        )
        yield from replay_in_real_time(frames, connection)


def read_url(
    source: Source, frame_range: FrameRange, options: DecoderOptions
) -> Iterator[LazyFrame]:
    """Yield the frames in `frame_range` of a file on an HTTP server."""
    if _get_scheme(source) in ("http", "https"):
        with _open_url(source, Timeouts(), source.name) as container:
            if demuxer.is_http_file(source.location, container):
                create_reader = partial(
                    VideoTrackReader, name=source.name, frame_range=frame_range, options=options
                )
                yield from _read_file(source, container, create_reader, Timeouts())
                return
    raise TokenCutError(f"{source.name} is a live stream, not a recording: use `live`")


def _get_scheme(source: Source) -> str:
    return source.location.partition(":")[0]


def _get_format_options(source: Source) -> dict[str, str]:
    # A short probe reduces the latency of the first frames, especially at low frame rates.
    options = {"analyzeduration": "1", "fpsprobesize": "0"}
    if _get_scheme(source).startswith("rtsp"):
        options["rtsp_flags"] = "prefer_tcp"  # a lost UDP packet corrupts the frame
    return options


@contextmanager
def _open_url(source: Source, timeouts: Timeouts, context: str = "") -> Iterator[InputContainer]:
    options = _get_format_options(source)
    with (
        video_reader.translate_ffmpeg_errors(context),
        demuxer.open_container(source.location, options, timeouts.read) as container,
    ):
        yield container


def _read_file(
    source: Source,
    container: InputContainer,
    create_reader: Callable[[InputContainer], VideoTrackReader],
    timeouts: Timeouts,
    on_packet: PacketCallback = None,
) -> Iterator[LazyFrame]:
    reader = create_reader(container)
    try:
        yield from reader.read_and_verify(on_packet)
    except TokenCutError:
        if reader.decoded_count or reader.format != "mov":
            raise
    else:
        return
    # Most MP4 files have their index at the end, and a server without range requests cannot seek.
    with tempfile.TemporaryFile() as copy:
        for chunk in _download_chunks(source.location, timeouts):
            copy.write(chunk)
            if on_packet:
                on_packet()
        copy.seek(0)
        with video_reader.open_file_container(copy) as seekable:
            yield from create_reader(seekable).read_and_verify(on_packet)


def _download_chunks(url: str, timeouts: Timeouts) -> Iterator[bytes]:
    from http.client import HTTPException
    from urllib import parse, request

    parts = parse.urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    url = parts._replace(netloc=host).geturl()
    passwords = request.HTTPPasswordMgrWithDefaultRealm()
    user, password = (parse.unquote(value or "") for value in (parts.username, parts.password))
    passwords.add_password(None, host, user, password)
    handlers = request.HTTPBasicAuthHandler(passwords), request.HTTPDigestAuthHandler(passwords)
    try:
        with request.build_opener(*handlers).open(url, timeout=timeouts.read) as response:
            while chunk := response.read(_CHUNK_BYTES):
                yield chunk
    except (OSError, ValueError, HTTPException) as error:
        raise TokenCutError(f"cannot download the file: {redact_text(error)}") from None
