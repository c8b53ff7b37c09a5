"""Prompted targets, tracking with the detector, and asynchronous inference."""

import gc
import threading
import tracemalloc
from functools import cache
from itertools import count

import numpy as np
import pytest

from tests.support.samples import load_photo
from tokencut_rt import Prompt, TokenCut, TokenCutError
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.video.live.runner import StreamRunner

SIZE_HW = 160, 320
SPRITE_SIZE = 72
SPRITES = {
    "cat": load_photo("chelsea", (90, 135))[9:81, 22:94],
    "cup": load_photo("coffee", (90, 135))[4:76, 30:102],
}


def render_scene(*sprites):
    """Draw (name, left, top) `sprites` on a plain background. Return the frame and their masks."""
    frame = np.dstack(
        [load_photo("gravel", SIZE_HW)[:, :, 0] // 6 + tint for tint in (90, 130, 110)]
    )
    y, x = np.indices((SPRITE_SIZE, SPRITE_SIZE)) - (SPRITE_SIZE - 1) / 2
    disc, masks = np.hypot(x, y) < SPRITE_SIZE / 2, []
    for name, left, top in sprites:
        masks.append(np.zeros(SIZE_HW, bool))
        masks[-1][top : top + SPRITE_SIZE, left : left + SPRITE_SIZE] = disc
        frame[masks[-1]] = SPRITES[name][disc]
    return frame, masks


def get_centre(left, top):
    return left + SPRITE_SIZE // 2, top + SPRITE_SIZE // 2


@cache
def get_cut(preset):
    return TokenCut(preset, size=320, device="cpu")


@pytest.fixture(params=["default", "objects"])
def preset_cut(request):
    return get_cut(request.param)


@pytest.mark.slow
def test_target_keeps_id_after_occlusion(preset_cut):
    cup = "cup", 230, 40
    scenes = [render_scene(("cat", 20, 40), cup), render_scene(("cat", 35, 45), cup)]
    scenes += [
        render_scene(cup),
        render_scene(("cup", 40, 45)),
        render_scene(("cat", 140, 70), ("cup", 20, 30)),
    ]
    scenes += scenes[-1:]
    results = list(preset_cut.video([frame for frame, _ in scenes], point=get_centre(20, 40)))
    assert [result.ids.tolist() for result in results] == [[1], [1], [], [], [1], [1]]
    assert [result.hidden for result in results] == [(), (), (1,), (1,), (), ()]
    assert results[2].to_dict()["hidden"] == [1]
    assert min(compute_mask_iou(results[n].mask, scenes[n][1][0]) for n in (0, 1, 5)) > 0.5
    assert scenes[4][1][0][results[4].mask].mean() > 0.8  # the first mask may be partial


@pytest.mark.slow
def test_target_is_not_confused_with_identical_distractor(preset_cut):
    distractor = "cat", 230, 40
    scenes = [render_scene(("cat", left, 40), distractor) for left in (20, 50, 80, 110)] + [
        render_scene(distractor)
    ] * 2
    results = list(preset_cut.stream([frame for frame, _ in scenes], mask=scenes[0][1][0]))
    assert (results[0].mask == scenes[0][1][0]).all()
    assert all(compute_mask_iou(results[n].mask, scenes[n][1][0]) > 0.5 for n in range(4))
    assert [result.hidden for result in results[4:]] == [(1,), (1,)]


@pytest.mark.slow
def test_follower_applies_direct_and_queued_prompts_and_roi(preset_cut, caplog):
    frame, (cat, cup) = render_scene(("cat", 20, 40), ("cup", 230, 40))
    follow = preset_cut.follower()
    both = follow(frame, point=[get_centre(230, 40), get_centre(20, 40)])
    after = follow(frame)
    assert both.ids.tolist() == after.ids.tolist() == [1, 2]
    assert min(map(compute_mask_iou, after.masks, (cup, cat))) > 0.5

    with pytest.raises(TokenCutError, match="no pixel"):
        follow(frame, point=(900, 5))
    follow.choose(point=(900, 5))
    assert follow(frame).ids.tolist() == [1, 2]
    assert "prompt is dropped" in caplog.text

    follow.choose(box=(16, 36, 96, 116))
    assert follow(frame).ids.tolist() == [2]
    follow.set_roi((0, 0, 160, 160))
    assert compute_mask_iou(follow(frame).mask, cat) > 0.5
    follow.clear()
    result = follow(frame)
    assert (result.ids.tolist(), result.followed) == ([2], ())
    assert compute_mask_iou(result.mask, cat) > 0.5


@pytest.mark.slow
def test_objects_are_added_corrected_and_removed_independently(preset_cut, caplog):
    frame, (_, cup) = render_scene(("cat", 20, 40), ("cup", 230, 40))
    follow, control = preset_cut.follower(), preset_cut.follower()
    for follower in (follow, control):
        assert follower.add_object(Prompt(points=get_centre(20, 40))) == 1
        assert follower(frame).ids.tolist() == [1]

    def process_frame():
        result = follow(frame)
        assert (result.masks[0] == control(frame).mask).all()
        return result

    left_half = cup & (np.arange(SIZE_HW[1]) < 266)
    assert follow.add_object(Prompt(mask=left_half)) == 2
    assert (process_frame().masks[1] == left_half).all()
    assert compute_mask_iou(process_frame().masks[1], left_half) > 0.5
    follow.correct_object(2, Prompt(box=(226, 36, 306, 116)))
    assert min(compute_mask_iou(process_frame().masks[1], cup) for _ in range(2)) > 0.6
    follow.correct_object(2, Prompt(negative_points=(290, 76)))
    for _ in range(3):
        assert process_frame().masks[1][76, [245, 290]].tolist() == [True, False]

    follow.remove_object(2)
    with pytest.raises(TokenCutError, match=r"object_id must be one of the ids \[1\], got 2"):
        follow.remove_object(2)
    follow.add_object(Prompt(points=(900, 5)))
    assert process_frame().followed == follow.object_ids == (1,)
    assert "prompt is dropped" in caplog.text
    follow.remove_object(1)
    assert [len(follow(frame)) for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_prompt_on_reference_frame_selects_tracked_object_and_keeps_ids():
    follow = get_cut("objects").follower()
    scenes = [render_scene(("cat", left, 40), ("cup", 230, 40)) for left in (20, 60, 100)]
    shown = follow(scenes[0][0])
    follow(scenes[1][0])
    cat_id = follow.add_object(Prompt(points=get_centre(20, 40)), reference=shown)
    assert cat_id == shown.labels[76, 56]
    result = follow(scenes[2][0])
    assert result.ids.tolist() == [cat_id]
    assert compute_mask_iou(result.mask, scenes[2][1][0]) > 0.7
    follow.clear()
    assert sorted(follow(scenes[2][0]).ids) == sorted(shown.ids) == [1, 2]


@pytest.mark.slow
def test_part_of_detected_object_keeps_its_extent():
    scenes = [render_scene(("cat", left, 40)) for left in range(20, 44, 4)]
    parts = [mask & (np.arange(SIZE_HW[0]) < 72)[:, None] for _, (mask,) in scenes]
    results = get_cut("objects").video([frame for frame, _ in scenes], mask=parts[0])
    assert min(compute_mask_iou(r.mask, part) for r, part in zip(results, parts, strict=True)) > 0.6


@pytest.mark.slow
def test_target_survives_jump_and_scene_cut():
    scenes = [render_scene(("cat", left, 40)) for left in (10, 120, 230, 30)]
    frame, (mask,) = scenes[-1]
    frame[~mask] = load_photo("brick", SIZE_HW)[~mask] // (4, 4, 1)
    results = get_cut("objects").video([frame for frame, _ in scenes], point=get_centre(10, 40))
    for result, (_, (mask,)) in zip(results, scenes, strict=True):
        assert result.ids.tolist() == [1]
        assert compute_mask_iou(result.mask, mask) > 0.6


@pytest.mark.slow
def test_next_arrival_does_not_replace_target_that_left():
    lefts = 150, 195, 240, None, 10, 80, 150, 220
    frames = [render_scene(*[("cat", left, 40)] * bool(left))[0] for left in lefts]
    results = get_cut("objects").video(frames, point=get_centre(150, 40))
    assert [result.hidden for result in results] == [()] * 3 + [(1,)] * 5


@pytest.mark.slow
def test_follower_memory_usage_is_constant():
    follow, (frame, masks) = (
        TokenCut(size=160, device="cpu").follower(),
        render_scene(("cat", 20, 40)),
    )
    follow(frame, mask=masks[0])
    tracemalloc.start()
    try:
        traced_bytes = []
        for frame_count in (10, 40):
            for _ in range(frame_count):
                follow(frame)
            gc.collect()  # also empties Python's free lists
            traced_bytes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert traced_bytes[1] - traced_bytes[0] < 100_000  # a frame's keys take 38 kB


@pytest.mark.slow
def test_new_track_is_delayed_in_stream_but_not_in_video(monkeypatch):
    clock = count(step=1 / 30)
    monkeypatch.setattr(StreamRunner, "get_elapsed_seconds", lambda *_: next(clock))
    cut, cat = get_cut("objects"), ("cat", 20, 40)
    frames = [render_scene(cat)[0]] + [
        render_scene(cat, ("cup", left, 40))[0] for left in (240, 225, 210)
    ]
    assert [sorted(result.ids) for result in cut.stream(frames)] == [[1], [1], [1], [1, 2]]
    assert [sorted(result.ids) for result in cut.video(frames)] == [[1], [1, 2], [1, 2], [1, 2]]


@pytest.mark.slow
def test_best_preset_segments_moving_object_or_falls_back_to_main_object():
    scenes = [render_scene(("cat", 20 + 4 * index, 40), ("cup", 230, 40)) for index in range(3)]
    frames = [frame for frame, _ in scenes]
    for result, (_, masks) in zip(get_cut("best").video(frames), scenes, strict=True):
        assert compute_mask_iou(result.mask, masks[0]) > 0.7
    static_frame, (cup,) = render_scene(("cup", 230, 40))
    assert all(
        compute_mask_iou(result.mask, cup) > 0.7
        for result in get_cut("best").video([static_frame] * 2)
    )
    assert [len(result) for result in get_cut("best").video([render_scene()[0]] * 2)] == [0, 0]


@pytest.fixture
def inference_gate(small_cut, monkeypatch):
    """An event that blocks inference while it is cleared."""
    gate, detect = threading.Event(), small_cut.pipeline.detect_candidates
    gate.set()
    monkeypatch.setattr(
        small_cut.pipeline, "detect_candidates", lambda job: gate.wait(60) and detect(job)
    )
    yield gate
    gate.set()


def test_every_frame_warps_masks_while_inference_is_blocked(small_cut, inference_gate):
    scenes = [render_scene(("cat", 20 + 6 * index, 40)) for index in range(12)]
    buffer, thread_count = scenes[0][0].copy(), threading.active_count()
    with small_cut.follower(every_frame=True) as follow:
        first = follow(buffer)
        inference_gate.clear()
        for frame, _ in scenes[1:]:
            buffer[:] = frame
            result = follow(buffer)
        assert (result.frame_number, result.ids.tolist()) == (11, [1])
        assert (
            compute_mask_iou(result.mask, scenes[-1][1][0])
            > 0.45
            > compute_mask_iou(result.mask, first.mask)
        )
        assert result.inference_age == pytest.approx(result.age + result.time)
        follow.set_roi((0, 0, 120, 160))
        assert follow(buffer).xyxy[0, 2] == 120
        inference_gate.set()
        follow.close()
        later = follow(buffer)
        assert later.inference_age < later.age + later.time
    assert threading.active_count() == thread_count


def test_background_error_is_raised_on_caller_thread(small_cut, monkeypatch):
    failed = threading.Event()

    def raise_error(job):
        failed.set()
        raise TokenCutError("out of memory")

    frame = render_scene(("cat", 20, 40))[0]
    with small_cut.follower(every_frame=True) as follow:
        follow(frame)
        monkeypatch.setattr(small_cut.pipeline, "detect_candidates", raise_error)
        follow(frame)
        assert failed.wait(60)
        follow.close()
        with pytest.raises(TokenCutError, match="out of memory"):
            follow(frame)
