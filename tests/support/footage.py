"""Synthetic video frames with ground-truth masks, and video files and servers for tests."""

import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, takewhile

import numpy as np
import pytest

from tests.support.samples import load_photo


def render_frame(index, size_hw=(160, 224), noise=0, sprite="chelsea"):
    """Return frame `index` and its mask: a sprite moves 3 pixels per frame on a static background."""
    height, width = size_hw
    frame = np.dstack(
        [load_photo("gravel", size_hw)[:, :, 0] // 3 + tint for tint in (70, 110, 90)]
    )
    top, left = height // 4, 16 + 3 * index % (width - 100)
    mask = np.zeros(size_hw, bool)
    mask[top : top + 80, left : left + 80] = True
    frame[mask] = load_photo(sprite, (100, 150))[10:90, 25:105].reshape(-1, 3)
    noise_values = np.random.default_rng(index).normal(0, noise, frame.shape)
    return (frame + noise_values).clip(0, 255).astype(np.uint8), mask


def write_video(
    path, frames, milliseconds=None, codec="libx264", encoder=None, audio=None, **options
):
    """Encode `frames`, which are RGB arrays or PyAV frames, to `path`.

    `encoder` sets codec context attributes. `audio` is a codec name and a duration of silence in
    seconds. `options` are container options.
    """
    av = pytest.importorskip("av")
    frames = [
        av.VideoFrame.from_ndarray(np.ascontiguousarray(f)) if isinstance(f, np.ndarray) else f
        for f in frames
    ]
    tick = Fraction(1, 1000 if milliseconds else 25)
    has_odd_size = (frames[0].height | frames[0].width) % 2
    settings = {"height": frames[0].height, "width": frames[0].width, "time_base": tick, "max_b_frames": 0,
                "pix_fmt": "yuv444p" if has_odd_size else "yuv420p"}  # fmt: skip
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            codec, rate=25, options={"crf": "12"} if codec == "libx264" else {}
        )
        for name, value in (settings | (encoder or {})).items():
            setattr(stream.codec_context, name, value)
        audio_stream = audio and container.add_stream(
            audio[0], rate=16000, layout="mono", bit_rate=32000
        )
        for index, frame in enumerate(frames):
            frame.pts = milliseconds[index] if milliseconds else index
            frame.time_base = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        for tenth in range(10 * audio[1] if audio else 0):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 1600), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 16000, 1600 * tenth
            container.mux(audio_stream.encode(silence))
        if audio:
            container.mux(audio_stream.encode())
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        time.sleep(0.02)


class RtspCamera:
    """A password-protected mediamtx server on loopback, with a thread that publishes frames to it."""

    PASSWORD = "s3cret!pw"

    def __init__(self, directory):
        self.program = require_program("mediamtx")
        self.port = find_free_port()
        self.config = directory / "mediamtx.yml"
        self.url = f"rtsp://robot:{self.PASSWORD}@127.0.0.1:{self.port}/camera"
        self.process = None
        self.published_count = 0
        self.key_frames = threading.Event()
        """Key frames are sent only while this event is set."""
        self.key_frames.set()

    def start(self, size_hw=(160, 224), transport="tcp"):
        """Start the server and the publisher, and wait until frames are being published."""
        rtp = _find_udp_port_pair()
        self.config.write_text(f"""
rtspAddress: 127.0.0.1:{self.port}
rtspTransports: [{transport}]
rtpAddress: 127.0.0.1:{rtp}
rtcpAddress: 127.0.0.1:{rtp + 1}
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers: [{{user: robot, pass: "{self.PASSWORD}", permissions: [{{action: publish}}, {{action: read}}]}}]
paths: {{camera: }}
""")
        self.published_count = 0
        self.process = subprocess.Popen(
            [self.program, self.config], cwd=self.config.parent, stdout=subprocess.DEVNULL
        )
        self.publisher = threading.Thread(
            target=self._publish_frames, args=(self.process, size_hw, transport)
        )
        self.publisher.start()
        wait_until(lambda: self.published_count > 2)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.publisher.join()

    def _publish_frames(self, server, size_hw, transport):
        import av

        frames = [render_frame(index, size_hw)[0] for index in range(20)]
        encoding = {"tune": "zerolatency", "preset": "ultrafast", "g": "100000", "forced-idr": "1"}
        while server.poll() is None:
            time.sleep(0.1)
            with (
                suppress(av.FFmpegError),
                av.open(self.url, "w", "rtsp", options={"rtsp_transport": transport}) as out,
            ):
                stream = out.add_stream("libx264", rate=25, options=encoding)
                stream.codec_context.height, stream.codec_context.width = size_hw
                for index in takewhile(lambda _: server.poll() is None, count()):
                    frame = av.VideoFrame.from_ndarray(frames[19 - abs(index % 38 - 19)])
                    frame.pts = index
                    if index % 5 == 0 and self.key_frames.is_set():
                        frame.pict_type = av.video.frame.PictureType.I
                    out.mux(stream.encode(frame))
                    self.published_count += 1
                    time.sleep(0.04)


def _find_udp_port_pair():
    """Return a free even UDP port for RTP, whose successor is free for RTCP."""
    while True:
        port = find_free_port() & ~1
        with suppress(OSError), ExitStack() as sockets:
            for number in (port, port + 1):
                sockets.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(
                    ("127.0.0.1", number)
                )
            return port


@contextmanager
def serve_http(handle_request):
    """Yield the URL of a loopback server that calls `handle_request(handler)` for each GET."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                handle_request(self)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
