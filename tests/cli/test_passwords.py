from pathlib import Path
from traceback import format_exception

import pytest

from tests.support.footage import serve_http
from tests.support.samples import call_cli
from tokencut_rt import TokenCutError


@pytest.fixture(scope="module")
def url():
    with serve_http(lambda handler: handler.send_error(401)) as address:
        yield address.replace("//", "//me:hunter2@") + "/video?user=me&psw=hunter3"


@pytest.mark.parametrize(
    "command",
    [
        "detect URL",
        "detect env:CAMERA_URL",
        "video URL",
        "video env:CAMERA_URL",
        "fit URL",
        pytest.param("train URL --out detector", marks=pytest.mark.slow),
        "label URL --out labels",
        "eval URL",
        "export --calibrate URL",
        "URL",
        "--URL",
        "doctor URL",
        "live 0 URL",
        "live 0 --url=URL",
        "live 0 --port URL",
        "live 0 --preset URL",
    ],
)
def test_commands_redact_password(url, tmp_path, monkeypatch, command):
    monkeypatch.setenv("CAMERA_URL", url)
    monkeypatch.setenv("COLUMNS", "500")  # line wrapping would split the password and hide a leak
    process = call_cli(*command.replace("URL", url).split(), cwd=tmp_path)
    assert process.returncode in (1, 2)
    assert "hunter" not in process.stdout + process.stderr


@pytest.mark.parametrize(
    "call",
    [
        lambda cut, url: cut(url),
        lambda cut, url: cut(Path(url)),
        lambda cut, url: list(cut.map(url)),
        lambda cut, url: list(cut.map([url])),
        lambda cut, url: list(cut.video(url)),
        lambda cut, url: list(cut.video(Path(url))),
        lambda cut, url: list(cut.stream([url])),
        lambda cut, url: list(cut.stream(url.partition("//")[2])),
    ],
)
def test_api_exceptions_redact_password(small_cut, url, call, caplog):
    with pytest.raises(TokenCutError) as caught:
        call(small_cut, url)
    assert "hunter" not in "".join(format_exception(caught.value)) + caplog.text


def test_unhandled_exception_traceback_redacts_password(url, monkeypatch):
    def raise_error(*arguments, **keywords):
        raise RuntimeError(url)

    monkeypatch.setattr("tokencut_rt.cli.app", raise_error)
    with pytest.raises(AssertionError, match="RuntimeError: http") as traceback:
        call_cli("doctor")
    assert "hunter" not in str(traceback.value)


def test_home_directory_is_expanded_in_arguments(tmp_path, monkeypatch):
    received = []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("tokencut_rt.cli.app", lambda arguments, **_: received.extend(arguments))
    call_cli("detect", "~/*.jpg", "--out=~/results", "~backup.jpg", cwd=tmp_path)
    assert received == ["detect", f"{tmp_path}/*.jpg", f"--out={tmp_path}/results", "~backup.jpg"]
