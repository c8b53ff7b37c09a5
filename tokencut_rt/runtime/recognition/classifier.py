"""Open-set classification of objects by their similarity to a few examples of each class.

An object's similarity to a class is its cosine with the class's prototype, the mean of the examples,
or its squared cosine with the nearest example if that is higher. A colour that no example has lowers
it: steeply if the examples agree in colour, as one product's do, and hardly at all if they do not.
Classes are ranked with only a mild colour weight. A brown cow is then nearest to a black cow, which
rejects it, and not to a brown horse, which might accept it.

No one threshold on that suits both cows, which resemble horses, and chairs, which hardly resemble
each other. The nearest class is therefore accepted relative to two measurements, as in the
score normalisation of speaker verification: the similarity that its own examples have to it, each
left out in turn, and the object's similarity to everyday reference objects, which is low for a
blurred or occluded view.

The constants were chosen on half of the images of a VOC subset, and on composed scenes of produce.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokencut_rt.runtime.recognition.embedding import Embedder, get_histograms, normalise_rows
from tokencut_rt.runtime.structures.class_matches import ClassMatches

REFERENCE_COUNT = 4  # the nearest reference objects, whose mean cosine is an object's typicality
MAX_RIVAL_FRACTION = 0.97  # an object that is nearly as similar to a second class stays unnamed
MAX_RANKING_COLOUR_WEIGHT = 0.5
MAX_THRESHOLD = 0.9
MIN_MATCH_SCORE = 0.5  # the score at the threshold
SCORE_EXPONENT = 8.0  # the odds of a score are the similarity over its threshold, to this power

_SINGLE_EXAMPLE_THRESHOLD = 0.56
_SINGLE_EXAMPLE_WEIGHT = 0.3  # of that threshold in a larger class, counted in further examples
_THRESHOLD_FACTOR = 1.07  # times the class's leave-one-out similarity and the object's typicality
_MIN_CLASS_TYPICALITY = 0.72  # below it the references say little, so a class's is rescaled
_MAX_COLOUR_WEIGHT = 2.5
_VIEW_COLOUR_DISTANCE = 0.02  # 1 - the overlap of the colour histograms of two views of an object
_VIEW_SIMILARITY = 0.85  # between two such views
_DUPLICATE_COSINE = 0.96  # closer examples, such as consecutive frames, show no variation
_MAX_SAMPLED_EXAMPLES = 64  # of a class, that are left out in turn
_MIN_CONFUSION_FRACTION = 0.9


class ClassModel(NamedTuple):
    vectors: np.ndarray  # unit rows: the prototype, then the examples if there are several
    colours: np.ndarray  # the root of the colour histogram for each of `vectors`
    colour_weight: float
    threshold: tuple[float, float]  # its intercept, and its slope over an object's typicality
    within_class_similarity: float  # that a new view is expected to have


class Classifier:
    """An immutable classifier for `class_names`, each of which has (n, channels) `descriptors`.

    Attributes:
        vectors: The classes' prototypes, followed by the examples of each class that has several.
        colours: The root of the colour histogram for each of `vectors`.
        starts: The row of `vectors` at which each class's examples start, and the row count.
        references: The reference objects, or none if no threshold depends on them.
    """

    def __init__(
        self, embedder: Embedder, class_names: Sequence[str], descriptors: Sequence[np.ndarray]
    ) -> None:
        from tokencut_rt.kernels.cpu.matching import PackedClasses, match_objects, pack_columns

        self._descriptors = descriptors
        self.embedder, self.class_names = embedder, tuple(class_names)
        vectors, colours, *parameters = zip(*_fit_classes(embedder, descriptors), strict=True)
        self.colour_weights, self.thresholds, self._within_class_similarities = (
            np.array(values, np.float32) for values in parameters
        )
        self.starts = np.cumsum([len(vectors), *(len(rows) - 1 for rows in vectors)])
        self.vectors, self.colours = map(_stack_prototypes_first, (vectors, colours))
        self.references = embedder.space.references[: None if self.thresholds[:, 1].any() else 0]
        classes = PackedClasses(
            pack_columns(np.vstack([self.vectors, self.references])),
            pack_columns(self.colours),
            np.append(self.starts, len(self.vectors) + len(self.references)),
            self.colour_weights,
            self.thresholds,
            REFERENCE_COUNT,
            MAX_THRESHOLD,
            MAX_RIVAL_FRACTION,
            SCORE_EXPONENT,
            MAX_RANKING_COLOUR_WEIGHT,
        )
        self._match, self._constants = match_objects, (tuple(embedder.projection), tuple(classes))

    def match_objects(self, descriptors: np.ndarray) -> ClassMatches:
        """Return the class of each of the (n, channels) `descriptors`, or -1 where none matches."""
        class_ids, _, scores = self._match(descriptors, *self._constants, -1)
        class_ids[scores < MIN_MATCH_SCORE] = -1
        return ClassMatches(class_ids, scores, self.class_names)

    def find_nearest_classes(self, descriptors: np.ndarray) -> np.ndarray:
        """Return each object's most similar class, whether or not that is a match."""
        return self._match(descriptors, *self._constants, -1)[0]

    def find_confusable_pairs(self) -> list[tuple[str, str]]:
        """Return the pairs of classes where most of one's examples are about as similar to the other."""
        pairs = set()
        for class_id, descriptors in enumerate(self._descriptors):
            samples = np.ascontiguousarray(_sample_rows(descriptors))
            rival_ids, similarities, _ = self._match(samples, *self._constants, class_id)
            is_close = (
                similarities >= _MIN_CONFUSION_FRACTION * self._within_class_similarities[class_id]
            )
            counts = np.bincount(rival_ids[is_close], minlength=1)
            if 2 * counts.max() > len(samples):
                pairs.add(tuple(sorted((class_id, int(counts.argmax())))))
        return [
            (self.class_names[first], self.class_names[second]) for first, second in sorted(pairs)
        ]


def _stack_prototypes_first(classes: Sequence[np.ndarray]) -> np.ndarray:
    return np.vstack([rows[:1] for rows in classes] + [rows[1:] for rows in classes])


def _fit_classes(embedder: Embedder, descriptors: Sequence[np.ndarray]) -> Iterator[ClassModel]:
    from tokencut_rt.kernels.cpu.matching import average_largest, compute_cosines, pack_columns

    stacked, references = np.vstack(descriptors), embedder.space.references
    vectors = normalise_rows(embedder.project_tokens(stacked))
    colours = np.sqrt(get_histograms(stacked))
    cosines = compute_cosines(vectors, pack_columns(references))
    typicality = average_largest(cosines, 0, len(references), REFERENCE_COUNT)
    for start, stop in pairwise(np.cumsum([0, *map(len, descriptors)])):
        yield _fit_class(vectors[start:stop], colours[start:stop], typicality[start:stop].mean())


def _fit_class(vectors: np.ndarray, colours: np.ndarray, typicality: float) -> ClassModel:
    """Measure a class's variation from the unit `vectors` and root histograms of its examples."""
    single_view = _MAX_COLOUR_WEIGHT, (_SINGLE_EXAMPLE_THRESHOLD, 0.0), _VIEW_SIMILARITY
    if len(vectors) == 1:
        return ClassModel(vectors, colours, *single_view)
    prototype = normalise_rows(vectors.mean(0))
    columns = np.vstack([prototype, vectors]), np.vstack([colours[0], colours])
    samples, sample_colours = _sample_rows(vectors), _sample_rows(colours)
    is_distinct = np.einsum("sc,ec->se", samples, vectors) < _DUPLICATE_COSINE
    if not (is_valid := is_distinct.any(1)).any():
        return ClassModel(columns[0], columns[1], *single_view)
    # A group of duplicates counts as one example.
    extra_count = len(vectors) * np.mean(1 / (~is_distinct).sum(1)) - 1
    samples, sample_colours = samples[is_valid], sample_colours[is_valid]
    is_distinct = is_distinct[is_valid]

    overlaps = np.einsum("sb,eb->se", sample_colours, colours) * is_distinct
    colour_distances = 1 - overlaps.max(1).clip(0, 1)
    spread = np.average([colour_distances.mean(), _VIEW_COLOUR_DISTANCE], weights=[extra_count, 1])
    colour_weight = _MAX_COLOUR_WEIGHT * min(1, _VIEW_COLOUR_DISTANCE / spread) ** 2
    prototypes = normalise_rows(np.einsum("se,ec->sc", is_distinct.astype(np.float32), vectors))
    cosines = (samples * prototypes).sum(1).clip(0)
    within_class_similarity = np.mean(cosines * np.exp(-colour_weight * colour_distances))

    prior_fraction = _SINGLE_EXAMPLE_WEIGHT / (_SINGLE_EXAMPLE_WEIGHT + extra_count)
    slope = (
        _THRESHOLD_FACTOR
        * within_class_similarity
        * max(1, _MIN_CLASS_TYPICALITY / max(typicality, 0.1))
    )
    threshold = prior_fraction * _SINGLE_EXAMPLE_THRESHOLD, (1 - prior_fraction) * slope
    return ClassModel(*columns, colour_weight, threshold, within_class_similarity)


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: -(-len(rows) // _MAX_SAMPLED_EXAMPLES)]
