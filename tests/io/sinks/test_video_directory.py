from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from tests.io.sinks.interruptions import fill_disk_after, record_killed_states
from tokencut_rt import TokenCutError
from tokencut_rt.io.sinks import video_directory
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.io.sinks.video_directory import VideoDirectoryWriter

pytest.importorskip("av")


@pytest.fixture(autouse=True)
def omit_frame_images(monkeypatch):
    monkeypatch.setattr(video_directory, "FRAME_DIRECTORIES", {})


def write_frames(directory, on_frame=lambda: None):
    with (
        OutputDirectory(directory, "video") as outputs,
        VideoDirectoryWriter(outputs, False) as writer,
    ):
        for index in range(3):
            result = SimpleNamespace(plot=np.array, time=index / 10)
            writer.add_frame(np.full((16, 16, 3), 90 * index, np.uint8), result, {"frame": index})
            on_frame()


def test_run_succeeds_after_kill_or_full_disk_at_any_write(tmp_path):
    write_frames(directory := tmp_path / "out")
    expected = (directory / "results.jsonl").read_text()
    states = record_killed_states(lambda: write_frames(directory), directory)
    assert len(states) > 15
    for write_count, state in enumerate(states):
        write_frames(state)
        with suppress(TokenCutError), fill_disk_after(write_count):
            write_frames(state)
        write_frames(state)
        assert (state / "results.jsonl").read_text() == expected


def test_concurrent_run_is_refused(tmp_path):
    def start_second_run():
        with pytest.raises(TokenCutError, match="another run"):
            write_frames(tmp_path / "out")

    write_frames(tmp_path / "out", start_second_run)
    assert len((tmp_path / "out/results.jsonl").read_text().splitlines()) == 3
