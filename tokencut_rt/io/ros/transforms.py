"""The tree of static transforms between a robot's frames, from /tf_static."""

import numpy as np

from tokencut_rt.io.ros.messages import TransformMessage


class StaticTransforms:
    """Finds the transform between any two connected frames."""

    def __init__(self) -> None:
        self._parents: dict[str, tuple[str, np.ndarray]] = {}

    def add_message(self, message: TransformMessage) -> None:
        """Add or replace the transforms of `message`, except invalid ones, which tf2 also ignores."""
        from scipy.spatial.transform import Rotation

        for stamped in message.transforms:
            t, q = stamped.transform.translation, stamped.transform.rotation
            values = np.array([t.x, t.y, t.z, q.x, q.y, q.z, q.w])
            if np.isfinite(values).all() and abs(np.linalg.norm(values[3:]) - 1) < 0.01:
                matrix = np.eye(4)
                matrix[:3, :3] = Rotation.from_quat(values[3:]).as_matrix()
                matrix[:3, 3] = values[:3]
                parent = stamped.header.frame_id.lstrip("/")
                self._parents[stamped.child_frame_id.lstrip("/")] = parent, matrix

    def find_transform(self, source: str, target: str) -> np.ndarray | None:
        """Return the 4 x 4 matrix that maps points from frame `source` to frame `target`, or None."""
        from_source, from_target = self._list_ancestors(source), self._list_ancestors(target)
        common = next((frame for frame in from_source if frame in from_target), None)
        return None if common is None else np.linalg.inv(from_target[common]) @ from_source[common]

    def _list_ancestors(self, frame: str) -> dict[str, np.ndarray]:
        """Return the transform from `frame` to itself and to each ancestor, the nearest first."""
        matrix = np.eye(4)
        ancestors = {frame: matrix}
        while frame in self._parents and self._parents[frame][0] not in ancestors:
            frame, to_parent = self._parents[frame]
            ancestors[frame] = matrix = to_parent @ matrix
        return ancestors
