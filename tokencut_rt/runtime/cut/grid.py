"""The mapping between an image's patches and the nodes of its graph."""

from types import ModuleType

import numpy as np

from tokencut_rt.kernels import Array


class PatchGrid:
    """A patch grid whose nodes are the patches that are not `ignored`, in row-major order."""

    def __init__(self, grid_hw: tuple[int, ...], ignored: np.ndarray | None = None) -> None:
        self.shape, self.ignored = (grid_hw[0], grid_hw[1]), ignored
        self._patch_indices = None if ignored is None else np.flatnonzero(~ignored)

    @property
    def corner_nodes(self) -> list[int]:
        """The node indices of the corner patches that are not ignored."""
        is_corner = np.zeros(self.shape, bool)
        is_corner[[0, 0, -1, -1], [0, -1, 0, -1]] = True
        return np.flatnonzero(self.gather_nodes(is_corner.ravel())).tolist()

    def gather_nodes(self, values: Array, xp: ModuleType = np) -> Array:
        """Select the nodes' rows of (patches, ...) `values`, an array of the module `xp`."""
        return values if self._patch_indices is None else values[xp.asarray(self._patch_indices)]

    def scatter_to_patches(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        """Expand (nodes,) `values` to (patches,), with `fill_value` at the ignored patches."""
        if self._patch_indices is None:
            return values
        patch_values = np.full(self.shape[0] * self.shape[1], fill_value, values.dtype)
        patch_values[self._patch_indices] = values
        return patch_values
