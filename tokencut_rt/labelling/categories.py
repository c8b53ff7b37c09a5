"""A dataset's classes: those of the gallery, followed by the clusters or one class for the rest."""

from collections.abc import Iterator
from itertools import count

from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.labelling.journal import ImageLabel, Journal, decode_vectors

DEFAULT_CLASS_NAME = "object"


class Categories:
    """The classes of the run in `journal`.

    Attributes:
        names: The unique class names. A class id is an index into it.
        named_count: The number of the gallery's classes, which come first.
    """

    def __init__(self, journal: Journal) -> None:
        self.names: list[str] = list(journal.description.get("class_names", ()))
        self.named_count, self._centroids = len(self.names), journal.centroids
        self._ids = {name: class_id for class_id, name in enumerate(self.names)}
        if self._centroids is not None:
            self._add_classes([format_cluster_name(index) for index in range(len(self._centroids))])
        elif not self.names or any(
            list_unnamed_indices(label) for _, label in journal.iter_labelled()
        ):
            self._add_classes([DEFAULT_CLASS_NAME])

    def iter_objects(self, label: ImageLabel) -> Iterator[tuple[int, JsonObject]]:
        """Yield the class id and the COCO annotation of each object of `label`."""
        cluster_indices = [0] * len(label["objects"])
        if self._centroids is not None and list_unnamed_indices(label):
            cosines = decode_vectors(label["embeddings"]) @ self._centroids.T
            cluster_indices = cosines.argmax(1).tolist()
        for item, cluster_index in zip(label["objects"], cluster_indices, strict=True):
            annotation = {key: value for key, value in item.items() if key != "class_name"}
            name = item.get("class_name")
            yield self.named_count + cluster_index if name is None else self._ids[name], annotation

    def _add_classes(self, names: list[str]) -> None:
        """Append `names`, each with a numeric suffix if the gallery has a class of that name."""
        for name in names:
            choices = (f"{name}_{number}" if number > 1 else name for number in count(1))
            self.names.append(next(choice for choice in choices if choice not in self._ids))


def format_cluster_name(index: int) -> str:
    return f"cluster_{index}"


def list_unnamed_indices(label: ImageLabel) -> list[int]:
    """List the indices of the objects that match no class of the gallery."""
    return [index for index, item in enumerate(label["objects"]) if "class_name" not in item]
