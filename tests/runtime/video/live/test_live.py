"""Live streams with the cut: mask stabilisation, ids, scene changes and adaptive size."""

import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.support.footage import render_frame
from tests.support.samples import get_data_path, load_photo
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.runtime.cut import eigen
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.video.live import adaptive_size
from tokencut_rt.runtime.video.tracking.scene_change import SceneChangeDetector
from tokencut_rt.runtime.video.tracking.stabiliser import MaskStabiliser


@pytest.mark.parametrize("motion", [False, True])
def test_stream_processes_every_frame_of_iterable(small_cut, motion):
    results = list(small_cut.stream((render_frame(index)[0] for index in range(4)), motion=motion))
    assert [(f.frame_number, f.dropped, f.ids.tolist()) for f in results] == [
        (n, 0, [1]) for n in range(4)
    ]
    assert all(
        compute_mask_iou(result.mask, render_frame(n)[1]) > 0.5 for n, result in enumerate(results)
    )
    assert all(0 < result.age < time.time() - result.capture_time + 1e-3 for result in results)
    assert all(result.inference_age == result.age for result in results)


@pytest.mark.slow
def test_stream_masks_flicker_less_than_independent_masks(small_cut):
    noisy = [
        (load_photo() + np.random.default_rng(n).normal(0, 8, (240, 240, 3)))
        .clip(0, 255)
        .astype(np.uint8)
        for n in range(12)
    ]

    def count_flips(results):
        return sum((a.patch_masks != b.patch_masks).sum() for a, b in pairwise(results))

    assert count_flips(small_cut.stream(noisy)) < count_flips(small_cut.map(noisy)) / 2


def test_scene_change_resets_masks_and_ids(small_cut):
    *_, before, after = small_cut.stream([load_photo()] * 2 + [load_photo("coffee")])
    assert (after.mask == small_cut(load_photo("coffee")).mask).all()
    assert after.ids != before.ids


def scale_exposure(image, gain):
    return (image * gain).clip(0, 255).astype(np.uint8)


def test_id_persists_through_exposure_change_and_camera_shift(small_cut):
    wide = load_photo("coffee", (200, 340))
    first, shifted = wide[:, :280], wide[:, 60:]
    frames = first, scale_exposure(first, 0.4), scale_exposure(first, 1.7), shifted
    assert [result.ids.tolist() for result in small_cut.stream(frames)] == [[1]] * 4


def test_scene_detector_measures_pan_and_ignores_flash():
    scene_detector, wide = SceneChangeDetector(), load_photo("astronaut", (256, 320))
    scene_detector.compare_frame(Frame(wide[:, :256]))
    flash = Frame(np.full((256, 256, 3), 255, np.uint8))
    assert scene_detector.compare_frame(flash) == (False, (0, 0), False)
    assert scene_detector.compare_frame(Frame(wide[:, 64:]))[:2] == (False, (-0.25, 0))
    darker = Frame(scale_exposure(wide[:, 64:], 0.5))
    assert scene_detector.compare_frame(darker) == (False, (0, 0), True)
    assert scene_detector.compare_frame(Frame(load_photo("rocket"))).is_cut


def test_scene_detector_ignores_fast_pan():
    scene_detector, directory = (
        SceneChangeDetector(),
        get_data_path("data", "davis/JPEGImages/480p/motocross-jump"),
    )
    assert all(
        not scene_detector.compare_frame(to_frame(path)).is_cut
        for path in sorted(directory.iterdir())
    )


def test_warm_start_saves_steps_and_converges_on_new_scene(small_cut):
    kernels = small_cut.pipeline.kernels
    old, new = (
        PatchGraph.from_keys(kernels, small_cut.engine.compute_keys(load_photo(n)[None])[0], 0.2)
        for n in ("astronaut", "coffee")
    )
    stabiliser, cold = MaskStabiliser(Settings()), eigen.solve_eigenpair(old)
    stabiliser.apply_hysteresis(GridDetections.from_objects([], cold.vector.reshape(15, 15), None))
    assert (
        eigen.solve_eigenpair(
            old, initial_vector=stabiliser.get_initial_vector((15, 15))
        ).step_count
        < cold.step_count
    )
    assert eigen.solve_eigenpair(
        new, initial_vector=stabiliser.get_initial_vector((15, 15))
    ).value == pytest.approx(eigen.solve_eigenpair(new).value, abs=1e-5)


def make_opposite_cuts():
    vector = np.tile(np.repeat(np.float32([1, -1]), 3), (4, 1))
    return (GridDetections.from_objects([(v > 0, 0.9)], v, None) for v in (vector, -vector))


def test_stabiliser_switches_sides_only_after_delay():
    left, right = make_opposite_cuts()
    stabiliser = MaskStabiliser(Settings())
    is_left = [
        stabiliser.apply_hysteresis(detections).masks[0, 0, 0]
        for detections in [left, right, right, left] + [right] * 20
    ]
    assert all(is_left[:10])
    assert not any(is_left[-5:])
    assert (
        len(stabiliser.apply_hysteresis(replace(right, confidence=np.float32([0.04]))).masks) == 1
    )


def test_stabiliser_switches_immediately_with_strong_prior():
    left, right = make_opposite_cuts()
    stabiliser = MaskStabiliser(Settings())
    stabiliser.apply_hysteresis(left)
    assert (
        stabiliser.apply_hysteresis(replace(right, prior=right.masks[0] * 0.9)).masks == right.masks
    ).all()


@pytest.fixture
def simulate_stream(monkeypatch):
    """Return a function that simulates a 20 fps stream whose default latency is `size` * 0.1 ms."""
    clock, controller = [0.0], adaptive_size.SizeController(20)
    largest = Geometry.from_source_size((480, 640), "auto", 16)
    monkeypatch.setattr(adaptive_size, "perf_counter", lambda: clock[0])

    def run_frames(frame_count, get_latency=lambda size: size / 10_000):
        sizes = []
        for _ in range(frame_count):
            sizes.append(
                controller.select_size(largest, lambda size: clock.append(clock.pop() + size / 1e4))
            )
            controller.record_latency(get_latency(sizes[-1] or 640))
        return sizes

    return run_frames


def test_size_adapts_to_latency_in_both_directions(simulate_stream):
    assert set(simulate_stream(100)) == {448}
    assert simulate_stream(300, lambda size: size / 5_000)[-1] == 224
    assert simulate_stream(300)[-1] == 448
    assert simulate_stream(300, lambda size: size / 100_000)[-1] is None


def test_failed_size_increase_backs_off_exponentially(simulate_stream):
    sizes = simulate_stream(4000, lambda size: 0.06 if size >= 448 else 0.03)
    assert sizes[-2000:].count(448) <= 60


@pytest.mark.slow
def test_target_fps_controls_stream_input_size(small_cut):
    sizes = [
        next(small_cut.stream([load_photo()], target_fps=rate)).geometry.input_hw
        for rate in (0.01, 1e5)
    ]
    assert sizes == [(224, 224), (96, 96)]
