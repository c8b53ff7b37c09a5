"""A gallery's examples, which any thread may change while another classifies objects."""

import logging
import os
import threading
from collections.abc import Iterable

import numpy as np

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.models.detector import SHIPPED_BACKBONE
from tokencut_rt.models.gallery_file import MAX_EXAMPLES, Example
from tokencut_rt.runtime.recognition.classifier import Classifier
from tokencut_rt.runtime.recognition.embedding import get_embedder
from tokencut_rt.runtime.structures.class_matches import ClassMatches
from tokencut_rt.runtime.structures.result import Detections

log = logging.getLogger(__name__)
_MAX_WARNINGS = 20


class ExampleSet:
    """The part of `Gallery` that needs no engine and no file.

    Attributes:
        backbone: The name of the backbone that described the examples.
    """

    def __init__(self, backbone: str = SHIPPED_BACKBONE, examples: Iterable[Example] = ()) -> None:
        self.backbone = backbone
        self._lock = threading.Lock()
        self._classes: dict[str, list[Example]] = {}
        self._classifier: Classifier | None = None
        self.insert_examples(examples)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.backbone, self.examples)

    def __len__(self) -> int:
        return len(self.examples)

    def __bool__(self) -> bool:
        return True  # an empty gallery is still a gallery

    def __repr__(self) -> str:
        return f"<Gallery of {len(self)} examples in {len(self.class_names)} classes>"

    @property
    def class_names(self) -> list[str]:
        """The classes in the order of their first examples. A class id is an index into it."""
        with self._lock:
            return list(self._classes)

    @property
    def examples(self) -> list[Example]:
        """All examples, grouped by class."""
        with self._lock:
            return [example for examples in self._classes.values() for example in examples]

    def add_objects(self, class_name: str, objects: Detections) -> list[Example]:
        """Add objects that were already detected, with no backbone pass.

        Args:
            class_name: The name of their class, which may be new.
            objects: A result, or a selection from one such as `found[0]`.

        Returns:
            The new examples.

        Raises:
            TokenCutError: `objects` is empty, or does not come from a detector of this backbone.

        Example:
            ```python
            gallery.add_objects("bolt", found[found.ids == 7])
            ```
        """
        if objects.descriptors is None or objects.embedder is not get_embedder(self.backbone):
            raise TokenCutError(
                f"objects must be a result of a detector that reads {self.backbone}"
            )
        if not len(objects):
            raise TokenCutError(f"objects is empty, so {class_name!r} has no example to add")
        source = objects.source and os.path.basename(objects.source)
        rows = zip(objects.xyxy.tolist(), objects.descriptors, strict=True)
        examples = [Example(class_name, source, tuple(box), row.copy()) for box, row in rows]
        self.insert_examples(examples)
        return examples

    def insert_examples(self, examples: Iterable[Example]) -> None:
        """Add `examples`, such as those of another gallery: all of them or, past the limit, none."""
        examples = list(examples)
        with self._lock:
            validate_example_count(sum(map(len, self._classes.values())) + len(examples))
            for example in examples:
                self._classes.setdefault(example.class_name, []).append(example)
            self._classifier = None

    def remove_example(self, example: Example | Iterable[Example]) -> None:
        """Remove examples. A class goes with its last one, which lowers the ids of later classes.

        Args:
            example: An item of `examples`, or the list that `add_example` returned.

        Raises:
            TokenCutError: An example is not in this gallery. Nothing is removed then.
        """
        removed = set(example) if isinstance(example, Iterable) else {example}
        with self._lock:
            if missing := removed.difference(*self._classes.values()):
                raise SettingsError(f"example must be in gallery.examples, got {missing.pop()!r}")
            classes = {n: [e for e in es if e not in removed] for n, es in self._classes.items()}
            self._classes = {name: examples for name, examples in classes.items() if examples}
            self._classifier = None

    def remove_class(self, class_name: str) -> None:
        """Remove every example of a class, which lowers the ids of later classes.

        Args:
            class_name: One of `class_names`.

        Raises:
            TokenCutError: The gallery has no such class.
        """
        self.validate_class_names("class_name", [class_name])
        self.remove_example([e for e in self.examples if e.class_name == class_name])

    def find_confusable_classes(self) -> list[tuple[str, str]]:
        """Find the classes that the examples do not tell apart.

        Returns:
            Pairs of class names. Objects of these classes will often stay unnamed, or be misnamed.
        """
        classifier = self.get_classifier()
        return classifier.find_confusable_pairs() if classifier else []

    def warn_of_confusable_classes(self) -> None:
        """Log a warning for the first few pairs of `find_confusable_classes`."""
        pairs = self.find_confusable_classes()
        for pair in pairs[:_MAX_WARNINGS]:
            log.warning("the examples do not tell %r from %r: add more, or merge them", *pair)
        if len(pairs) > _MAX_WARNINGS:
            log.warning("%d more pairs of classes are confusable", len(pairs) - _MAX_WARNINGS)

    def validate_class_names(self, parameter: str, names: Iterable[str]) -> None:
        known = self.class_names
        if unknown := [name for name in names if name not in known]:
            choices = ", ".join(map(repr, known))
            raise SettingsError(
                f"{parameter} must be in the gallery ({choices:.500}), got {unknown[0]!r}"
            )

    def match_objects(self, descriptors: np.ndarray) -> ClassMatches:
        """Return the class of each of the (n, channels) `descriptors`."""
        if classifier := self.get_classifier():
            return classifier.match_objects(descriptors)
        return ClassMatches.create_unmatched(len(descriptors))

    def get_classifier(self) -> Classifier | None:
        """Return the classifier of the current examples, or None if there are none."""
        with self._lock:
            if self._classes and not self._classifier:
                rows = [np.array([e.descriptor for e in es]) for es in self._classes.values()]
                self._classifier = Classifier(
                    get_embedder(self.backbone), list(self._classes), rows
                )
            return self._classifier


def validate_example_count(count: int) -> None:
    if count > MAX_EXAMPLES:
        raise TokenCutError(f"a gallery holds at most {MAX_EXAMPLES:,} examples, got {count:,}")
