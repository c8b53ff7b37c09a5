"""Label propagation by ridge regression on the keys, which stay on the engine's device.

A linear model maps a patch's key to the fraction of the patch that the object covers. It is fitted to
the prompted frame and to the latest one, so it adapts without drifting from what was prompted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokencut_rt.kernels import Array, Kernels

_RIDGE_PENALTY = 0.1  # for unit keys
_BIAS_FEATURE = 0.3  # about the norm of a centred key's largest component, for good conditioning
_INITIAL_STEPS, _UPDATE_STEPS = 20, 2  # of conjugate gradients; an update starts from the last fit
_CONTEXT_RADIUS_PATCHES = 4  # all background this near to the object is in the training set
_BACKGROUND_STRIDE = 7  # and one in this many patches elsewhere
_MIN_DISTRACTOR_DISTANCE_PATCHES = 3
_MIN_DISTRACTOR_LABEL = 0.1


@dataclass(frozen=True, eq=False)
class LabelledFrame:
    """A frame's keys, with the fraction of each patch that an object covers."""

    kernels: Kernels
    keys: Array  # (patches, channels), on the device
    labels: np.ndarray  # (rows, columns), from 0 to 1

    @property
    def mask(self) -> np.ndarray:
        """The object's patches, of which there is at least one."""
        return self.labels >= min(0.5, self.labels.max())

    @cached_property
    def distances(self) -> np.ndarray:
        return compute_distances(self.mask)

    @cached_property
    def samples(self) -> tuple[Array, Array]:
        """The unit keys and the labels of the training patches, on the device."""
        is_sampled = self.distances.ravel() <= _CONTEXT_RADIUS_PATCHES
        is_sampled[::_BACKGROUND_STRIDE] = True
        labels = self.labels.ravel()[is_sampled].astype(np.float32)
        indices = is_sampled.nonzero()[0]
        return gather_unit_keys(self.kernels, self.keys, indices), self.kernels.xp.asarray(labels)

    def compare_keys(self, keys: Array, margin: int) -> float:
        """Return the mean cosine with another frame's `keys`, within `margin` patches of the mask."""
        indices, kernels = np.flatnonzero(self.distances <= margin), self.kernels
        pair = (gather_unit_keys(kernels, frame_keys, indices) for frame_keys in (self.keys, keys))
        return float(kernels.xp.einsum("nd,nd->n", *pair).mean())

    @cached_property
    def mean_key(self) -> np.ndarray:
        """The direction of the object's mean key, as a unit vector on the host."""
        mean = self.kernels.to_host(self.kernels.xp.einsum("nd,n->d", *self.samples))
        return mean / max(float(np.linalg.norm(mean)), 1e-12)


class RidgeModel:
    """A linear map from unit keys to labels. `first` provides the origin of the keys."""

    def __init__(self, first: LabelledFrame) -> None:
        self._kernels, self._centre = first.kernels, first.samples[0].mean(0)
        self._weights = first.kernels.xp.zeros(len(self._centre) + 1, np.float32)
        self._step_count = _INITIAL_STEPS

    def fit_frames(self, frames: Sequence[LabelledFrame]) -> None:
        """Run conjugate gradients from the last fit. No step waits for the device."""
        xp, penalty = self._kernels.xp, np.float32(_RIDGE_PENALTY)
        unit_keys, labels = map(xp.concatenate, zip(*(f.samples for f in frames), strict=True))
        features, weights = self._to_features(unit_keys), self._weights

        def apply_normal_matrix(vector: Array) -> Array:
            predicted = xp.einsum("nd,d->n", features, vector)
            return xp.einsum("nd,n->d", features, predicted) + penalty * vector

        residual = direction = xp.einsum("nd,n->d", features, labels) - apply_normal_matrix(weights)
        squared_norm, tiny = (residual * residual).sum(), np.float32(1e-20)
        for _ in range(self._step_count):
            product = apply_normal_matrix(direction)
            step = squared_norm / ((direction * product).sum() + tiny)
            weights, residual = weights + step * direction, residual - step * product
            previous, squared_norm = squared_norm, (residual * residual).sum()
            direction = residual + squared_norm / (previous + tiny) * direction
        self._weights, self._step_count = weights, _UPDATE_STEPS

    def predict_labels(self, unit_keys: Array) -> np.ndarray:
        """Return a label for each of the device's `unit_keys`, from about 0 to 1, on the host."""
        labels = self._kernels.xp.einsum("nd,d->n", self._to_features(unit_keys), self._weights)
        return self._kernels.to_host(labels)

    def _to_features(self, unit_keys: Array) -> Array:
        xp = self._kernels.xp
        bias = xp.full((len(unit_keys), 1), _BIAS_FEATURE, np.float32)
        return xp.concatenate([unit_keys - self._centre, bias], 1)


class LabelPropagator:
    """Predicts one object's labels in later frames. It computes nothing until then."""

    def __init__(self, first: LabelledFrame) -> None:
        self._first = first
        self._fitted: LabelledFrame | None = None

    def predict_labels(self, latest: LabelledFrame, keys: Array, indices: np.ndarray) -> np.ndarray:
        """Return the labels of the patches at `indices` of the frame after `latest`.

        No linear model rejects an identical object nearby. A background patch therefore gets 0 if it
        resembles itself in `latest` more than it resembles the object.
        """
        kernels, xp = latest.kernels, latest.kernels.xp
        if self._fitted is not latest:
            self._model.fit_frames([self._first, latest])
            self._fitted = latest
        unit_keys = gather_unit_keys(kernels, keys, indices)
        labels = self._model.predict_labels(unit_keys)
        if keys.shape == latest.keys.shape:
            is_apart = latest.distances.ravel()[indices] >= _MIN_DISTRACTOR_DISTANCE_PATCHES
            if len(rows := np.flatnonzero(is_apart & (labels > _MIN_DISTRACTOR_LABEL))):
                earlier = gather_unit_keys(kernels, latest.keys, indices[rows])
                earlier -= xp.asarray(latest.mean_key)
                margins = xp.einsum("nd,nd->n", earlier, xp.take(unit_keys, xp.asarray(rows), 0))
                labels[rows[kernels.to_host(margins) > 0]] = 0
        return labels

    @cached_property
    def _model(self) -> RidgeModel:
        return RidgeModel(self._first)


def gather_unit_keys(kernels: Kernels, keys: Array, indices: np.ndarray) -> Array:
    """Return the rows `indices` of the device array `keys`, normalised."""
    xp = kernels.xp
    rows = xp.take(keys, xp.asarray(indices), 0)
    return rows / xp.sqrt(xp.einsum("nd,nd->n", rows, rows) + np.float32(1e-12))[:, None]


def compute_distances(mask: np.ndarray) -> np.ndarray:
    """Return each patch's distance from the non-empty bool `mask`, in patches."""
    from scipy.ndimage import distance_transform_edt

    return np.asarray(distance_transform_edt(~mask), np.float32)
