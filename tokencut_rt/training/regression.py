"""Logistic regression, for the linear units of a prior head."""

import numpy as np

from tokencut_rt.runtime.priors.linear import sigmoid

_MAX_NEWTON_STEPS = 12
_CHUNK_ROWS = 8192  # converted to float32 at a time


def fit_logistic_regression(inputs: np.ndarray, labels: np.ndarray, penalty: float) -> np.ndarray:
    """Return the weights followed by the bias, fitted to (n, channels) `inputs` by Newton's method.

    The L2 `penalty` is relative to the mean squared norm of the inputs, so that one value suits the
    scale of any backbone.
    """
    row_count, channel_count = inputs.shape
    subsample = inputs[:: row_count // _CHUNK_ROWS + 1].astype(np.float32)
    mean_squared_norm = np.mean(subsample**2) * channel_count
    regulariser = np.diag([penalty * mean_squared_norm] * channel_count + [1e-9]) * row_count
    parameters = np.zeros(channel_count + 1)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = regulariser @ parameters, regulariser.copy()
        for start in range(0, row_count, _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            rows = np.pad(inputs[chunk].astype(np.float32), ((0, 0), (0, 1)), constant_values=1)
            probabilities = sigmoid(rows @ parameters.astype(np.float32))
            gradient += rows.T @ (probabilities - labels[chunk])
            rows *= np.sqrt(probabilities * (1 - probabilities))[:, None]
            hessian += rows.T @ rows
        step = np.linalg.solve(hessian, gradient)
        parameters -= step
        if step @ gradient < 1e-7 * row_count:
            break
    return parameters.astype(np.float32)
