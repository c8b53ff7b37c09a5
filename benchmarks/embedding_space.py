"""Fit the embedding space of the detector's backbone, from images with no labels.

    python -m benchmarks.embedding_space OUT.safetensors DIRECTORY...

The shipped file was fitted to `unlabelled` and `unlabelled-scenes` of the data directory.

An object and its mutual nearest neighbours in other images are mostly of one kind, so their
differences show the variation that does not matter: pose, scale, lighting and background. The
projection whitens it (within-class covariance normalisation; Hatch et al., 2006). It then shrinks the
principal components that hold little else, and drops the last of them.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.cluster.vq import kmeans2

from tokencut_rt import TokenCut
from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.models.embedding_space import EmbeddingSpace
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.recognition.embedding import normalise_rows

_SIZE = 448
_NEIGHBOUR_COUNT = 10
_ROUND_COUNT = 2  # each finds the neighbours again, in the space of the previous one
_REGULARISATION = 0.1  # of the mean eigenvalue
_DIMENSIONS = 128
_REFERENCE_COUNT = 512


def fit_embedding_space(model: Model, tokens: np.ndarray, images: np.ndarray) -> EmbeddingSpace:
    """Fit to objects' (n, channels) mean `tokens`. `images` has the index of each one's image."""
    centred = tokens - tokens.mean(0)
    whitening = np.diag(1 / centred.std(0))
    for _ in range(_ROUND_COUNT):
        first, second = _find_mutual_neighbours(normalise_rows(centred @ whitening), images)
        values, vectors = np.linalg.eigh(np.cov((centred[first] - centred[second]).T))
        whitening = vectors / np.sqrt(values + _REGULARISATION * values.mean())
    values, vectors = np.linalg.eigh(np.cov((centred @ whitening).T))
    projection = (whitening @ vectors * (values / (values + np.median(values))))[:, -_DIMENSIONS:]
    embedded = normalise_rows(centred @ projection)
    initial = embedded[np.linspace(0, len(embedded) - 1, _REFERENCE_COUNT).astype(int)]
    references = normalise_rows(kmeans2(embedded, initial, minit="matrix")[0])
    return EmbeddingSpace(tokens.mean(0), projection, references, model.fingerprint, model.taps[-1])


def _find_mutual_neighbours(vectors: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, ...]:
    cosines = np.where(images[:, None] == images, -1, vectors @ vectors.T)
    is_near = cosines >= np.partition(cosines, -_NEIGHBOUR_COUNT)[:, -_NEIGHBOUR_COUNT, None]
    return np.nonzero(is_near & is_near.T)


def main(output_path: str, *directories: str) -> None:
    with TokenCut("objects", precision="fp32", size=_SIZE) as cut:
        rows = [found.descriptors for directory in directories for found in cut.map(directory)]
    images = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    space = fit_embedding_space(cut.model, np.vstack(rows)[:, :-COLOUR_BIN_COUNT], images)
    Path(output_path).write_bytes(space.to_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
