"""The library when it is embedded in a host program."""

import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.footage import render_frame, write_video
from tests.support.samples import ROOT, load_photo


def run_python(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def test_concurrent_calls_match_sequential_calls(small_cut):
    images = [
        load_photo(name, (150, width))
        for name in ("astronaut", "coffee", "rocket")
        for width in (150, 200, 260)
    ]
    with ThreadPoolExecutor(4) as pool:
        concurrent = [result.to_dict() for result in pool.map(small_cut, images * 3)]
    assert concurrent == [small_cut(image).to_dict() for image in images] * 3


def test_library_preserves_global_state_and_respects_thread_limit():
    pytest.importorskip("threadpoolctl")
    script = """
import logging, os, signal, time
import cv2, numpy, scipy.linalg, threadpoolctl
def get_global_state():
    return (
        list(logging.root.handlers), logging.root.level, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM),
        cv2.getNumThreads(), sorted(pool["num_threads"] for pool in threadpoolctl.threadpool_info()), os.sched_getaffinity(0),
        numpy.geterr(), numpy.random.get_state()[1].tolist(), {k: v for k, v in os.environ.items() if "TELEMETRY" not in k},
    )
before = get_global_state()
import tokencut_rt
from tests.support.samples import load_photo
cut = tokencut_rt.TokenCut(threads=1, refine="crf", device="cpu")
cut.warmup((480, 480))
wall_time, cpu_time = time.perf_counter(), time.process_time()
list(cut.map([load_photo("coffee", (480, 480))] * 5))
print(get_global_state() == before, time.process_time() - cpu_time < 1.1 * (time.perf_counter() - wall_time))
"""
    assert run_python("-c", script) == "True True\n"


def test_to_supervision_converts_boxes_masks_and_ids(small_cut):
    pytest.importorskip("supervision")
    result = next(small_cut.stream([load_photo()]))
    converted = result.to_supervision()
    assert (converted.xyxy == result.xyxy).all()
    assert (converted.area.tolist(), converted.tracker_id.tolist()) == ([result.mask.sum()], [1])
    assert len(small_cut(np.zeros((9, 9), np.uint8)).to_supervision()) == 0


def test_camera_loop_example_prints_tracked_object(tmp_path):
    clip = write_video(tmp_path / "a.mp4", [render_frame(index)[0] for index in range(5)])
    assert "frame 4: object 1 at" in run_python(ROOT / "examples/camera_loop.py", clip)


def test_gpu_example_prints_object_colour(create_gpu_cut, monkeypatch, capsys):
    monkeypatch.setattr("tokencut_rt.TokenCut", lambda device: create_gpu_cut(size=128))
    runpy.run_path(str(ROOT / "examples/gpu_frames.py"))
    red, _, blue = eval(capsys.readouterr().out.partition(": ")[2])
    assert red > 2 * blue
