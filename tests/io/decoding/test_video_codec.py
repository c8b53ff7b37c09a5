"""The accelerated decoders give the software decoder's frames, or are not used."""

import struct
import subprocess
import sys

import pytest

from tests.support.footage import render_frame, write_video
from tests.support.samples import ROOT
from tokencut_rt import TokenCutError
from tokencut_rt.io.decoding import video_codec
from tokencut_rt.io.decoding.video_codec import DecoderOptions, VideoDecoder
from tokencut_rt.io.sources.frame_range import FrameRange
from tokencut_rt.io.sources.recordings import read_recording

av = pytest.importorskip("av")

FRAMES = [render_frame(index, noise=8)[0][40:104, :96] for index in range(24)]


class FakeHardwareContext:
    """A software decoder that returns NV12, as NVDEC does. It can fail, or lose the colour range."""

    def __init__(self, context, failing_call=None, is_inexact=False):
        self._context, self._failing_call, self._is_inexact = context, failing_call, is_inexact
        self.flush_buffers, self.call_count = context.flush_buffers, 0

    def decode(self, packet):
        self.call_count += 1
        if self.call_count == self._failing_call:
            raise av.error.ExternalError(1, "the GPU was reset")
        frames = [frame.reformat(format="nv12") for frame in self._context.decode(packet)]
        for frame in frames if self._is_inexact else ():
            frame.color_range = 2
        return frames


@pytest.fixture
def clip(tmp_path, monkeypatch):
    """A rotated video with B-frames, which counts as large enough to accelerate."""
    monkeypatch.setattr(video_codec, "_MIN_ACCELERATED_PIXELS", 0)
    path = write_video(
        tmp_path / "a.mp4", FRAMES, encoder={"max_b_frames": 3, "gop_size": 8}, movflags="faststart"
    )
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 65536, 0, -65536, 0)
    path.write_bytes(data)
    return path


def describe_frames(path, *options, frames=(0, None, 1)):
    described, decoder = [], DecoderOptions(*options)
    try:
        for frame in read_recording(path, decoder=decoder, frame_range=FrameRange(*frames)):
            described.append((frame.frame_number, frame.time_seconds, frame.rgb.tobytes()))
    except TokenCutError as error:
        described.append(str(error))
    return described


def test_absent_gpu_falls_back_to_software(clip):
    assert describe_frames(clip, 1, 99) == describe_frames(clip)


def test_frame_threads_match_one_thread_on_damaged_files(clip, monkeypatch):
    monkeypatch.setattr(VideoDecoder, "_decode_in_software", None)
    threaded, strided = describe_frames(clip, 3), describe_frames(clip, 3, frames=(1, None, 17))
    monkeypatch.undo()
    assert threaded == describe_frames(clip)
    assert strided == threaded[1::17]

    monkeypatch.setattr(video_codec, "_MIN_ACCELERATED_PIXELS", 0)
    data = clip.read_bytes()
    with av.open(clip) as container:
        positions = [packet.pos for packet in container.demux() if packet.size]
    damaged = [data[:start] + b"\xff" * 4 + data[start + 4 :] for start in positions[4::6]]
    for content in (data[: len(data) * 3 // 4], *damaged):
        clip.write_bytes(content)
        expected = describe_frames(clip)
        assert "damaged" in expected[-1]
        assert describe_frames(clip, 3) == expected


@pytest.mark.slow
def test_closing_frame_threads_does_not_deadlock_if_ffmpeg_logs_through_python(clip):
    """Importing torchvision, for example, installs PyAV's log callback."""
    script = f"""
import itertools, av
from tokencut_rt.io.decoding import video_codec
av.logging.set_level(av.logging.ERROR)
video_codec._MIN_ACCELERATED_PIXELS = 0
for packet_count in list(range(1, 10)) * 5:
    with av.open({str(clip)!r}) as container:
        context = container.streams.video[0].codec_context
        decoder = video_codec.VideoDecoder(context, video_codec.DecoderOptions(4), 1)
        for packet in itertools.islice(container.demux(), packet_count):
            decoder.decode_packet(packet)
        del decoder
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=100).returncode == 0


@pytest.mark.parametrize(
    ("behaviour", "call_count"),
    [({}, 27), ({"is_inexact": True}, 2), *(({"failing_call": n}, n) for n in (1, 3, 12, 16, 27))],
)
def test_hardware_decoder_is_used_only_while_it_matches(clip, monkeypatch, behaviour, call_count):
    expected, create_context, contexts = describe_frames(clip), VideoDecoder._create_context, []

    def create_fake_context(decoder, thread_count, gpu_index):
        contexts.append(FakeHardwareContext(create_context(decoder, thread_count), **behaviour))
        return contexts[-1]

    monkeypatch.setattr(av.codec.hwaccel, "hwdevices_available", lambda: ["cuda"])
    monkeypatch.setattr(VideoDecoder, "_create_context", create_fake_context)
    assert describe_frames(clip, 1, 0) == expected
    monkeypatch.setenv(video_codec.HARDWARE_VARIABLE, "0")
    assert describe_frames(clip, 1, 0) == expected
    assert [context.call_count for context in contexts] == [call_count]
