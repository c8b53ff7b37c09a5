"""Training data for the prior: a teacher labels patches, and a logistic regression is fitted to them."""

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import Kernels
from tokencut_rt.runtime.priors import unioncut
from tokencut_rt.training.regression import fit_logistic_regression

TEACHERS = ("unioncut", "found", "found+union")
_MAX_STORED_VALUES = 100_000_000  # float16 elements, over all sampled keys
_MIN_BACKGROUND_COSINE = 0.3  # from FOUND
_L2_PENALTY = 2e-4


def label_patches(
    teacher: str,
    kernels: Kernels,
    keys: np.ndarray,
    attention: np.ndarray,
    grid_hw: tuple[int, int],
    thread_count: int,
) -> np.ndarray:
    """Return a flat foreground mask. FOUND needs the class token's (patches, heads) `attention`."""
    labels = np.ones(len(keys), bool)
    if "union" in teacher:
        votes = unioncut.count_votes(kernels, keys, grid_hw, thread_count)
        labels &= unioncut.threshold_votes(votes)[0].ravel()
    if "found" in teacher:
        labels &= ~_find_background(keys, attention)
    return labels


def _find_background(keys: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """Mark the patches similar to the one with minimum attention, as FOUND does.

    Attention heads are weighted by their sparsity.
    """
    active_counts = np.maximum((attention > attention.mean()).sum(0), 1)
    weights = np.log(active_counts.sum() / active_counts) if len(active_counts) > 1 else np.ones(1)
    weighted = (keys.reshape(len(keys), len(weights), -1) * weights[:, None]).reshape(keys.shape)
    normalised = weighted / np.linalg.norm(weighted, axis=1, keepdims=True)
    seed = (attention * weights).sum(1).argmin()
    return np.einsum("nd,d->n", normalised, normalised[seed]) > _MIN_BACKGROUND_COSINE


class PriorTrainingSet:
    """A random sample of labelled keys, whose memory is bounded for any `image_count`."""

    def __init__(self, image_count: int, channel_count: int) -> None:
        self._keys_per_image = max(1, _MAX_STORED_VALUES // channel_count // max(1, image_count))
        self._rng = np.random.default_rng(0)
        self._keys: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []

    def add_image(self, keys: np.ndarray, labels: np.ndarray) -> None:
        indices = self._rng.permutation(len(keys))[: self._keys_per_image]
        self._keys.append(keys[indices].astype(np.float16))
        self._labels.append(labels[indices])

    def fit(self) -> np.ndarray:
        """Return the weights followed by the bias."""
        if not any(labels.any() and not labels.all() for labels in self._labels):
            raise TokenCutError(
                f"the teacher found no object in the {len(self._keys)} readable images of source; "
                "use images that show objects"
            )
        keys, labels = np.concatenate(self._keys), np.concatenate(self._labels)
        return fit_logistic_regression(keys, labels, _L2_PENALTY)
