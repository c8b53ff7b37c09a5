from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencut_rt.io.redaction import redact_source, redact_text

HOST = "127.0.0.1"  # used only in strings, never connected to


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("rtsp://me:hunter2@HOST/a", "rtsp://***@HOST/a"),
        ("rtsp://me:x@/ hunter2@HOST", "rtsp://***@HOST"),
        ("rtsp://me:it's\"hunter2@HOST", "rtsp://***@HOST"),
        ("rtsp://hunter2@HOST:554/a?channel=1", "rtsp://***@HOST:554/a?channel=***"),
        ("rtmp://HOST/live/hunter2", "rtmp://HOST/live/***"),
        ("rtmps://me:x@HOST:443/app/a/hunter2?b=1", "rtmps://***@HOST:443/app/***?b=***"),
        ("rtsp:/me:hunter2@HOST", "rtsp:/***@HOST"),
        ("me:hunter2@HOST/a", "***@HOST/a"),
        ("HOST/v.cgi?psw=hunter2", "HOST/v.cgi?psw=***"),
        ("http://HOST/v?user=me&psw=hunter2&x=1", "http://HOST/v?user=***&psw=***&x=***"),
        ("http://HOST/v?user=me@home&loginpas=hunter2", "http://HOST/v?user=***&loginpas=***"),
        ("http://HOST/v?psw=my hunter2#", "http://HOST/v?psw=***"),
        ("http://HOST/v?hunter2", "http://HOST/v?***"),
        ("http://HOST/v?psw=a&hunter2", "http://HOST/v?psw=***&***"),
        ("rtsp://HOST/user=me_password=hunter2_ch=1", "rtsp://HOST/user=***"),
        ("rtsp://HOST/user=me&pw=hunter2&ch=1.sdp", "rtsp://HOST/user=***&pw=***&ch=***"),
        ('rtspsrc location=rtsp://HOST user-pw="a hunter2" ! fakesink', "rtspsrc location=rtsp://HOST user-pw=*** ! fakesink"),
        ("rtspsrc location=rtsp://me:hunter2!@HOST latency=0!fakesink", "rtspsrc location=rtsp://***@HOST latency=0!fakesink"),
        ('souphttpsrc location="http://HOST?psw=hunter2" is-live=1 ! jpegdec', 'souphttpsrc location="http://HOST?psw=***" is-live=1 ! jpegdec'),
    ],
)  # fmt: skip
def test_credentials_are_redacted(source, expected):
    source, expected = source.replace("HOST", HOST), expected.replace("HOST", HOST)
    assert redact_source(source) == expected
    assert (
        redact_text(f"{expected} disconnected (the stream ended)")
        == f"{expected} disconnected (the stream ended)"
    )
    assert redact_text(f"Directory {source!r} does not exist.").endswith("does not exist.")
    assert "hunter2" not in redact_text(f"Directory {source!r} does not exist.")


@pytest.mark.parametrize(
    "text",
    [
        "photos/key=1/logo@2x.png: no object",
        "preview at http://127.0.0.1:8080/",
        "tau=0.2 is too high: is key=None meant?",
        "videotestsrc pattern=red ! video/x-raw,format=I420 ! appsink",
        "frames/img_??.png: no images found",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_text(text) == text


def test_existing_file_name_is_not_redacted(tmp_path):
    (path := tmp_path / "saved.jpg?w=100").touch()
    assert redact_source(path) == str(path)


@given(
    st.text("ab1@:/?#=%'\"!+\\;", max_size=6),
    st.text("ab1@:/?#=%'\"!+\\; ", max_size=6),
    st.sampled_from(["rtsp://me:{}@HOST:554/a", "http://HOST:80/v?x=1&p={}&y=2", "http://u:p@HOST/v?p={}"]),
)  # fmt: skip
def test_arbitrary_password_is_redacted(before, after, template):
    url = template.replace("HOST", HOST).format(f"Z{before}Z{after}Z")
    assert "Z" not in redact_source(url)
    assert "Z" not in redact_text(f"Got {url!r}, and then {PurePosixPath(url)}")
