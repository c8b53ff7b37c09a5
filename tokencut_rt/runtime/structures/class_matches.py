"""The gallery classes of a result's objects."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class ClassMatches:
    ids: np.ndarray  # (n,) indices into `gallery_names`, or -1 where no class matches
    scores: np.ndarray  # float32 (n,) from 0 to 1; a match has at least 0.5
    gallery_names: tuple[str, ...] = ()

    @classmethod
    def create_unmatched(cls, count: int) -> "ClassMatches":
        return cls(np.full(count, -1), np.zeros(count, np.float32))

    @property
    def names(self) -> list[str | None]:
        return [self.gallery_names[index] if index >= 0 else None for index in self.ids.tolist()]

    def select_objects(self, indices: np.ndarray) -> "ClassMatches":
        return ClassMatches(self.ids[indices], self.scores[indices], self.gallery_names)

    def to_dicts(self) -> list[dict[str, object]]:
        """Return each object's fields in a JSON record."""
        rows = zip(self.names, self.ids.tolist(), self.scores.tolist(), strict=True)
        return [{"class_name": n, "class_id": i, "class_score": round(s, 4)} for n, i, s in rows]
