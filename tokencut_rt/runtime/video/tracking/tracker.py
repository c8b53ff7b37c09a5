"""Multi-object tracking, by optimal assignment on motion and appearance."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.runtime.recognition.voting import ClassVotes

CONFIRMATION_FRAMES = 3  # as in SORT (Bewley et al., 2016)
_CONFIRMATION_SECONDS = (
    0.15  # two hits this far apart suffice, so a low frame rate misses no object
)
_MAX_GAP_SECONDS = 2.0
_BORDER_FRACTION = 1 / 16  # of the region; too little of a box within it is visible to confirm it
_MAX_INTERVAL_RATIO = 3.0  # after a frame that is this much later than usual, velocities are stale
_MIN_INTERVAL_SECONDS = 1e-3
_EXPOSURE_SETTLING_SECONDS = 0.5  # for which colours are not compared after a change of exposure

# Cosines of embeddings, measured on the road, belt and bottle clips and on DAVIS.
MIN_SIMILARITY = 0.35  # for a detection where the track is expected
REID_MIN_SIMILARITY = 0.7  # for a detection elsewhere
MIN_COLOUR_SIMILARITY = 0.75  # of the colour channels: the histograms' Bhattacharyya coefficient


@dataclass(eq=False)
class Track:
    """One object's identity. `Tracker` stores its position and appearance."""

    id: int = 0  # until it is first reported
    votes: ClassVotes = field(default_factory=ClassVotes)
    is_followed: bool = False  # such a track never expires


class Observations(NamedTuple):
    """The objects of one frame."""

    boxes: np.ndarray  # float64 (n, 4), in fractions of the frame's long side
    embeddings: np.ndarray  # float32 (n, channels); the cut's objects have no channels


class Tracker:
    """Associates each frame's objects with existing tracks.

    For each frame, call `start_frame`, `match_tracks` and `update_tracks`. Row i of `states` and of
    `embeddings` belongs to `tracks[i]`, and i is called the track's column.

    With `requires_confirmation`, a track is confirmed by consecutive hits, or immediately in a scene's
    first frame, and not while its box lies in the region's border.
    """

    def __init__(self, requires_confirmation: bool) -> None:
        from tokencut_rt.kernels.cpu.association import TRACK_STATE

        self._requires_confirmation = requires_confirmation
        self.tracks: list[Track] = []
        self.states = np.zeros(0, TRACK_STATE)
        self.embeddings = np.zeros((0, 0), np.float32)
        self.bounds, self.shift = np.zeros(4), np.zeros(2)
        self.time = 0.0  # in seconds; unlike the source's time, it always increases
        self.previous_time = 0.0
        self._source_time: float | None = None
        self._exposure_change_time = -np.inf
        self._last_velocity = np.zeros(2)
        self._is_first_frame, self.trusts_velocity = True, False

    @property
    def min_colour_similarity(self) -> float:
        is_settled = self.time - self._exposure_change_time > _EXPOSURE_SETTLING_SECONDS
        return MIN_COLOUR_SIMILARITY if is_settled else 0.0

    def start_frame(
        self, time_seconds: float, bounds: np.ndarray, shift: np.ndarray, changes_exposure: bool
    ) -> None:
        """Advance to a frame whose region is the box `bounds`, and whose background moved by `shift`."""
        elapsed = 0.0 if self._source_time is None else time_seconds - self._source_time
        interval = max(elapsed, _MIN_INTERVAL_SECONDS)
        self.trusts_velocity = interval <= _MAX_INTERVAL_RATIO * (self.time - self.previous_time)
        self.previous_time, self.time = self.time, self.time + interval
        self._source_time, self.bounds, self.shift = time_seconds, bounds, shift
        if changes_exposure:
            self._exposure_change_time = self.time

    def reset_scene(self) -> None:
        """Remove every track that is not followed."""
        self._filter_tracks(np.array([track.is_followed for track in self.tracks], bool))
        self._is_first_frame, self.trusts_velocity, self._last_velocity = True, False, np.zeros(2)

    def match_tracks(self, seen: Observations, excluded: list[int] | None = None) -> np.ndarray:
        """Return each object's column, or -1 for a new object. No column is in `excluded`."""
        from scipy.optimize import linear_sum_assignment

        from tokencut_rt.kernels.cpu.association import score_pairs

        columns = np.full(len(seen.boxes), -1)
        if not (len(columns) and self.tracks):
            return columns
        scores = score_pairs(
            *seen,
            self.states,
            self.embeddings,
            max(0, seen.embeddings.shape[1] - COLOUR_BIN_COUNT),
            (MIN_SIMILARITY, REID_MIN_SIMILARITY, self.min_colour_similarity),
            self.bounds,
            self.shift,
            self.time,
            self.trusts_velocity,
        )
        if excluded:
            scores[:, excluded] = 0
        rows, assigned = linear_sum_assignment(scores, maximize=True)
        columns[rows] = np.where(scores[rows, assigned] > 0, assigned, -1)
        return columns

    def add_track(self, box: np.ndarray, embedding: np.ndarray) -> int:
        """Create a track with no hit, and return its column."""
        state = np.zeros(1, self.states.dtype)
        state["box"] = state["first_box"] = box
        state["first_time"] = state["last_time"] = self.time
        state["velocity"] = self._last_velocity  # objects on a belt or a road move alike
        embeddings = self.embeddings.reshape(len(self.tracks), len(embedding))
        self.states = np.concatenate([self.states, state])
        self.embeddings = np.concatenate([embeddings, embedding[None]])
        self.tracks.append(Track())
        return len(self.tracks) - 1

    def restart_track(self, column: int, box: np.ndarray, embedding: np.ndarray) -> None:
        """Move a track to `box` with a new appearance, and forget its velocity."""
        state, self.embeddings[column] = self.states[column], embedding
        state["box"], state["velocity"], state["hit_count"] = box, 0, 0

    def update_tracks(
        self, seen: Observations, columns: np.ndarray, duplicates: list[int] | None = None
    ) -> tuple[list[Track], np.ndarray]:
        """Apply the matches in `columns`, and remove the expired tracks and the `duplicates`.

        Returns:
            Each object's track, and whether it is confirmed.
        """
        from tokencut_rt.kernels.cpu.association import update_states

        for row in (columns < 0).nonzero()[0]:
            columns[row] = self.add_track(seen.boxes[row], seen.embeddings[row])
        update_states(self.states, self.embeddings, columns, *seen, self.bounds, self.time)
        tracks = [self.tracks[column] for column in columns.tolist()]
        is_confirmed = self.states["is_confirmed"][columns]
        if not is_confirmed.all():
            is_confirmed |= self._find_confirmed(self.states[columns])
            self.states["is_confirmed"][columns] = is_confirmed
        if tracks and is_confirmed[oldest := columns.argmin()]:
            self._last_velocity = self.states["velocity"][columns[oldest]].copy()
        if len(tracks) < len(self.tracks):
            is_alive = self._find_alive()
            is_alive[duplicates or []] = False
            self._filter_tracks(is_alive | [track.is_followed for track in self.tracks])
        self._is_first_frame = False
        return tracks, is_confirmed

    def predict_boxes(self) -> np.ndarray:
        """Return the (tracks, 4) boxes at the present time, at constant velocity."""
        steps = self.states["velocity"] * (self.time - self.states["last_time"])[:, None]
        return self.states["box"] + np.concatenate([steps, steps], 1)

    def _find_confirmed(self, states: np.ndarray) -> np.ndarray:
        if not self._requires_confirmation:
            return np.ones(len(states), bool)
        is_persistent = states["hit_count"] >= CONFIRMATION_FRAMES
        is_persistent |= self.time - states["first_time"] >= _CONFIRMATION_SECONDS
        is_inside = self._measure_depths(states["box"]) > _BORDER_FRACTION
        return is_inside & (is_persistent | self._is_first_frame)

    def _find_alive(self) -> np.ndarray:
        """A track survives a gap if it is confirmed, and its velocity keeps it in the region."""
        gaps = self.time - self.states["last_time"]
        may_return = self.states["is_confirmed"] & (gaps <= _MAX_GAP_SECONDS)
        has_left = self._measure_depths(self.predict_boxes()) <= 0
        has_left &= self._measure_depths(self.states["box"]) > 0  # unlike one that a new ROI omits
        return (gaps == 0) | (may_return & ~has_left)

    def _measure_depths(self, boxes: np.ndarray) -> np.ndarray:
        """Return how far `boxes` reach into the region, as fractions of its size."""
        start, end = self.bounds[:2], self.bounds[2:]
        return (np.minimum(boxes[:, 2:] - start, end - boxes[:, :2]) / (end - start)).min(1)

    def _filter_tracks(self, is_kept: np.ndarray) -> None:
        if not is_kept.all():
            self.tracks = [self.tracks[column] for column in is_kept.nonzero()[0]]
            self.states, self.embeddings = self.states[is_kept], self.embeddings[is_kept]


def compare_embeddings(embeddings: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosines of (n, channels) `embeddings` with one `other`, and of their colours."""
    colours, other_colour = embeddings[:, -COLOUR_BIN_COUNT:], other[-COLOUR_BIN_COUNT:]
    norms = np.linalg.norm(colours, axis=1) * np.linalg.norm(other_colour)
    products = np.einsum("nc,c->n", colours, other_colour)
    return np.einsum("nc,c->n", embeddings, other), products / np.maximum(norms, 1e-12)
