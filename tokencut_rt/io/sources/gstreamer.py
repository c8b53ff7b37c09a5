"""GStreamer pipelines, run by gst-launch so that they do not depend on the OpenCV build.

The pipeline writes raw frames to a pipe. Their layout is parsed from the caps that `gst-launch -v`
prints.
"""

import os
import re
import select
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO

import numpy as np

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.raw_video import COLOUR_FORMATS, RawVideoLayout
from tokencut_rt.io.redaction import redact_text
from tokencut_rt.io.sources.connection import Connection, FrameGenerator
from tokencut_rt.io.sources.locations import Source

_PROGRAM = "gst-launch-1.0"
_SINK = "tokencut_sink"
_CAPS = re.compile(rf":{_SINK}\.GstPad:sink: caps = video/x-raw")
_ERROR_LINE = re.compile(r"(?:ERROR|WARNING(?=: erroneous)): (.*)")
_SETUP_ERROR = re.compile(r"erroneous pipeline|pipeline could not be constructed|No URI handler")
# decodebin's request. gst-launch may omit the first form, but prints the second with the error.
_MISSING_ELEMENT = re.compile(r"Missing (?:element|decoder): .*")
_PROPERTY_VALUE = re.compile(r'(?<=") to ".*')  # of a property that could not be set; may be secret
_INSTALL_HINT = "check the name, or install its plug-in (such as gstreamer1.0-plugins-base)"
_FINITE_SOURCE = re.compile(r"\b(filesrc|multifilesrc|splitmuxsrc|num-buffers)\b|file://")
_PIPE_BYTES = 1 << 20  # Linux's default limit for an unprivileged user
_LINE_BYTES = 1 << 16
_POLL_INTERVAL_SECONDS = 0.2


def check_pipeline(source: Source) -> None:
    if not shutil.which(_PROGRAM):
        raise TokenCutError(f"a GStreamer pipeline needs {_PROGRAM}: install gstreamer1.0-tools")
    _split_arguments(source)


def is_finite_pipeline(source: Source) -> bool:
    """Decide from the description, because a network source also sends EOS when it disconnects."""
    return bool(_FINITE_SOURCE.search(source.location))


def stream_pipeline(source: Source, connection: Connection) -> FrameGenerator:
    """Yield the pipeline's frames. A finite pipeline plays at its native rate.

    Raise `SettingsError` if the pipeline does not parse or lacks an element.
    """
    read_end, write_end = os.pipe()  # not stdout, to which Jetson's camera source logs
    with open(read_end, "rb", buffering=0) as pipe:
        try:
            process = _launch_process(source, write_end, sync=is_finite_pipeline(source))
        finally:
            os.close(write_end)
        with process:
            assert process.stdout
            output = _OutputParser(process.stdout)
            try:
                for load in _read_frames(pipe, output, connection):
                    yield LazyFrame(source.name, time.monotonic(), load)
                if connection.cancelled.is_set():
                    return
                status = process.wait()
            finally:
                process.kill()
    connection.is_finite = is_finite_pipeline(source)
    if status:
        raise TokenCutError(output.error_message or f"{_PROGRAM} exited with status {status}")


def _launch_process(source: Source, write_end: int, sync: bool) -> "subprocess.Popen[bytes]":
    # Offer 16-bit grey only if it is requested: a colour camera could otherwise negotiate it.
    requested = re.findall(r"\bformat\s*=\s*(?:\(string\))?\s*(\w+)", source.location)
    is_16_bit = requested and requested[-1].upper().startswith("GRAY16")
    formats = "GRAY16_LE" if is_16_bit else ",".join(COLOUR_FORMATS)
    sink = (
        f"! videoconvert ! videoscale ! video/x-raw,format={{{formats}}},pixel-aspect-ratio=1/1 "
        f"! fdsink name={_SINK} fd={write_end} sync={str(sync).lower()}"
    )
    with suppress(ImportError, AttributeError, OSError):  # a larger pipe is only an optimisation
        import fcntl

        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return subprocess.Popen(
        [_PROGRAM, "-v", "--no-fault", *_split_arguments(source), *sink.split()],
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[write_end],
        env=os.environ | {"LANGUAGE": "en"},
        start_new_session=True,  # Ctrl-C must signal only this process, not the child
    )


def _split_arguments(source: Source) -> list[str]:
    """Split the pipeline into arguments with shell rules, removing a final appsink."""
    lexer = shlex.shlex(re.sub(r"!\s*appsink\b[^!]*$", "", source.location), posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise SettingsError(f"cannot parse the GStreamer pipeline: {error}") from None


class _OutputParser:
    """Parses the output of gst-launch. It must be drained, or a full pipe blocks the pipeline."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.at_eof = False
        self.layout: RawVideoLayout | None = None
        self.error_message: str | None = None
        self._missing_element: str | None = None
        self._partial_line = b""

    def read(self) -> None:
        data = self.file.read(_LINE_BYTES)
        self.at_eof = not data
        *lines, self._partial_line = (self._partial_line[-_LINE_BYTES:] + data).split(b"\n")
        for line in lines:
            self._parse_line(line.decode(errors="replace"))
        if self.error_message and not self.layout:
            self._check_setup_error(self.error_message)

    def _check_setup_error(self, message: str) -> None:
        """Raise without waiting for gst-launch, which can hang after a failed preroll."""
        if self._missing_element:
            raise SettingsError(f"{self._missing_element}; install its plug-in ({message})")
        if _SETUP_ERROR.search(message):
            hint = f"; {_INSTALL_HINT}" if 'no element "' in message else ""
            raise SettingsError(message.rstrip(".") + hint)

    def _parse_line(self, line: str) -> None:
        if _CAPS.search(line):
            layout = RawVideoLayout.from_caps(line)
            if self.layout and self.layout.frame_bytes != layout.frame_bytes:
                raise TokenCutError("the frame size changed")  # frame boundaries are now unknown
            self.layout = layout
        elif missing := _MISSING_ELEMENT.match(line):
            self._missing_element = missing[0]
        elif not self.error_message and (error := _ERROR_LINE.match(line)):
            self.error_message = redact_text(_PROPERTY_VALUE.sub("", error[1]))


def _read_frames(
    pipe: IO[bytes], output: _OutputParser, connection: Connection
) -> Iterator[Callable[[], np.ndarray]]:
    """Yield a converter for each frame until gst-launch exits or is cancelled. Reads never block."""
    buffer = np.empty(0, np.uint8)
    filled, drained = 0, False
    while not connection.cancelled.is_set():
        open_files = [] if output.at_eof else [output.file]
        if output.layout and not drained:
            open_files.append(pipe)
        if not open_files:
            return
        ready = select.select(open_files, [], [], _POLL_INTERVAL_SECONDS)[0]
        if output.file in ready:
            output.read()
        if pipe in ready and output.layout:
            if not filled:
                buffer = np.empty(output.layout.frame_bytes, np.uint8)
            count = os.readv(pipe.fileno(), [buffer[filled:].data])
            drained = not count
            filled += count
            if filled == len(buffer):
                yield partial(output.layout.decode_buffer, buffer)
                filled = 0
