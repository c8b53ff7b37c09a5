"""The class of a track, voted over its frames."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tokencut_rt.runtime.structures.class_matches import ClassMatches

_DECAY = 0.95  # of earlier votes at each frame of the track, which halves them in 14 frames
# A blurred or truncated view often matches nothing, so such a frame is weak evidence.
_UNMATCHED_WEIGHT = 0.25


@dataclass
class ClassVotes:
    """The votes of one track's frames. A track owns one instance, and passes it to `vote_classes`."""

    gallery_names: tuple[str, ...] = ()
    counts: dict[int, float] = field(default_factory=dict)  # by class id, which may be -1
    score_sums: dict[int, float] = field(default_factory=dict)

    def add_vote(
        self, class_id: int, score: float, gallery_names: tuple[str, ...]
    ) -> tuple[int, float]:
        """Count one frame, and return the winning class id with its mean score."""
        if gallery_names is not self.gallery_names:  # each change to the examples makes a new tuple
            self.gallery_names, self.counts, self.score_sums = gallery_names, {}, {}
        for sums, value in ((self.counts, 1.0), (self.score_sums, score)):
            for key in sums:
                sums[key] *= _DECAY
            sums[class_id] = sums.get(class_id, 0.0) + value
        winner = max(self.counts, key=self._compute_support)
        return winner, self.score_sums[winner] / self.counts[winner]

    def _compute_support(self, class_id: int) -> float:
        return self.score_sums[class_id] if class_id >= 0 else _UNMATCHED_WEIGHT * self.counts[-1]


def vote_classes(votes: Sequence[ClassVotes], matches: ClassMatches) -> ClassMatches:
    """Add one frame's `matches` to the `votes` of their tracks, and return the tracks' classes.

    A change to the gallery restarts the votes, so that a new example takes effect at once.
    """
    frame_votes = zip(votes, matches.ids.tolist(), matches.scores.tolist(), strict=True)
    winners = [track.add_vote(i, score, matches.gallery_names) for track, i, score in frame_votes]
    ids, scores = np.reshape(winners, (-1, 2)).T
    return ClassMatches(ids.astype(int), scores.astype(np.float32), matches.gallery_names)
