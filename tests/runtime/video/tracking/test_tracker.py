"""Association of drawn boxes and embeddings with tracks."""

from itertools import count

import numpy as np
import pytest

from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.runtime.video.tracking.tracker import Observations, Tracker

WHITE_CAR, RED_CAR, WHITE_CUP = (0, 0), (0, 1), (1, 0)


class Scene:
    """Feeds a tracker with boxes in a 100 x 100 frame, and numbers its confirmed tracks."""

    def __init__(self, fps=30, requires_confirmation=True):
        self.tracker, self.interval = Tracker(requires_confirmation), 1 / fps
        self.time, self.ids = 0, count(1)

    def assign_ids(self, boxes, looks=None, shift=(0, 0), changes_exposure=False):
        embeddings = np.zeros((len(boxes), 2 + COLOUR_BIN_COUNT), np.float32)
        for row, (shape, colour) in zip(embeddings, looks or [WHITE_CAR] * len(boxes), strict=True):
            row[shape], row[2 + colour] = 0.75**0.5, 0.5
        seen = Observations(np.reshape(boxes, (-1, 4)) / 100, embeddings)
        self.time += self.interval
        bounds = np.array([0.0, 0, 1, 1])
        self.tracker.start_frame(self.time, bounds, np.divide(shift, 100), changes_exposure)
        tracks, is_confirmed = self.tracker.update_tracks(seen, self.tracker.match_tracks(seen))
        for track in np.array(tracks)[is_confirmed]:
            track.id = track.id or next(self.ids)
        return [track.id for track in tracks]


def test_ids_persist_through_reordering_gap_and_pan():
    scene, boxes = Scene(), np.array([[10, 10, 15, 15], [50, 50, 55, 55]])
    assert scene.assign_ids(boxes) == [1, 2]
    assert scene.assign_ids([]) == []
    assert scene.assign_ids(boxes[::-1]) == [2, 1]
    assert scene.assign_ids(boxes + np.array([30, 0, 30, 0]), shift=(30, 0)) == [1, 2]


@pytest.mark.parametrize("other", [RED_CAR, WHITE_CUP])
def test_id_never_passes_to_object_that_looks_different(other):
    scene, boxes = Scene(), [[10, 10, 40, 40], [25, 10, 55, 40]]
    assert scene.assign_ids(boxes, [WHITE_CAR, other]) == [1, 2]
    assert scene.assign_ids(boxes, [other, WHITE_CAR]) == [2, 1]
    assert scene.assign_ids(boxes, [other, other]) == [2, 0]


def test_colour_may_change_with_exposure():
    scene, boxes = Scene(), [[10, 10, 40, 40]]
    assert scene.assign_ids(boxes) == scene.assign_ids(boxes, [RED_CAR], changes_exposure=True)


@pytest.mark.parametrize("fps", [2, 30])
@pytest.mark.parametrize(("gap_seconds", "keeps_id"), [(1, True), (3, False)])
def test_gap_is_measured_in_seconds(fps, gap_seconds, keeps_id):
    scene, boxes = Scene(fps), [[10, 10, 40, 40]]
    for frame in [boxes] + [[]] * (gap_seconds * fps):
        scene.assign_ids(frame)
    assert (scene.assign_ids(boxes) == [1]) == keeps_id


def test_id_survives_stall_after_fast_frames():
    scene = Scene(200)
    assert [scene.assign_ids([[x, 10, x + 20, 30]]) for x in (10, 14, 18)] == [[1]] * 3
    scene.interval = 5
    assert scene.assign_ids([[22, 10, 42, 30]]) == [1]


@pytest.mark.parametrize(
    ("fps", "expected"), [(30, [0, 0, None, 0, 0, 1]), (3, [0, 1, None, 1, 1, 1])]
)
def test_track_is_confirmed_by_three_hits_or_by_two_at_low_frame_rate(fps, expected):
    scene = Scene(fps)
    scene.assign_ids([])
    ids = [scene.assign_ids([] if i is None else [[10, 10, 40, 40]]) for i in expected]
    assert ids == [[] if i is None else [i] for i in expected]


def test_track_in_border_is_confirmed_after_moving_inside():
    scene = Scene()
    ids = [scene.assign_ids([[30, 0, 60, height]])[0] for height in (4, 5, 5, 6, 10, 5)]
    assert ids == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("stride", [1, 5, 10])
@pytest.mark.parametrize("seed", range(4))
def test_each_identical_part_on_conveyor_gets_one_id(seed, stride):
    rng = np.random.default_rng(seed)
    starts, lanes = -20 - np.cumsum(rng.uniform(45, 110, 6)), rng.uniform(35, 45, 6)
    scene, speed, pairs = Scene(30 / stride), rng.uniform(1.5, 2.2), set()
    for frame_number in range(0, 520, stride):
        lefts = starts + speed * frame_number
        boxes = np.stack([lefts, lanes, lefts + 15, lanes + 10], 1) + rng.normal(0, 0.3, (6, 4))
        boxes = boxes.clip(0, 100)
        parts = np.flatnonzero(boxes[:, 2] - boxes[:, 0] > 4)
        pairs.update(zip(parts.tolist(), scene.assign_ids(boxes[parts]), strict=True))
    assert {pair for pair in pairs if pair[1]} == {(part, part + 1) for part in range(6)}
    assert not scene.tracker.tracks
