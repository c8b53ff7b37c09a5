"""The objects of a label run, as examples for a gallery."""

import heapq
from collections import defaultdict
from pathlib import Path

from tokencut_rt.errors import TokenCutError
from tokencut_rt.labelling.reader import LabelledImage, read_label_run

_UNNAMED_CATEGORIES = (None, "object")


def select_run_examples(directory: Path, max_examples: int) -> list[tuple[str, LabelledImage, int]]:
    """Return the class name, image and annotation index of each class's most confident objects.

    The classes are the categories of the run's instances.json, which a user may have renamed. The
    result is ordered by image, so that each image takes one backbone pass.
    """
    images, candidates = read_label_run(directory), defaultdict(list)
    for image_index, image in enumerate(images):
        for index, item in enumerate(image.annotations):
            if item["category"] not in _UNNAMED_CATEGORIES:
                candidates[item["category"]].append((-item["score"], image_index, index))
    if not candidates:
        raise TokenCutError(
            f"{directory} has no named object: label with --clusters or --gallery, or rename the "
            'category "object" in its instances.json'
        )
    selected = sorted(
        (image_index, index, name)
        for name, rows in candidates.items()
        for _, image_index, index in heapq.nsmallest(max_examples, rows)
    )
    return [(name, images[image_index], index) for image_index, index, name in selected]
