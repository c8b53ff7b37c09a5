"""Labelling of image files as journal entries."""

import json
from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sinks.coco import to_coco_annotation
from tokencut_rt.labelling.journal import ImageLabel, JournalEntry, encode_vectors
from tokencut_rt.runtime.structures.result import Detections


def label_images(cut: TokenCut, images: Iterable[tuple[str, str]]) -> Iterator[JournalEntry]:
    """Yield an entry for each (name, path) of `images`."""
    inputs, input_copies = tee(images)
    results = cut.map((Path(path) for _, path in inputs), return_errors=True)
    for (name, _), result in zip(input_copies, results, strict=True):
        if isinstance(result, TokenCutError):
            yield JournalEntry(name, None, str(result), cut.engine.precision)
        else:
            yield JournalEntry(name, json.dumps(_create_label(result)), None, cut.engine.precision)


def _create_label(result: Detections) -> ImageLabel:
    objects = [to_coco_annotation(result, index) for index in range(len(result))]
    for item, name, score in zip(objects, result.class_names, result.class_scores, strict=True):
        if name is not None:
            item |= {"class_name": name, "class_score": round(float(score), 4)}
    label = ImageLabel(width=result.size_wh[0], height=result.size_wh[1], objects=objects)
    if objects and result.descriptors is not None:
        label["embeddings"] = encode_vectors(result.embeddings)
    return label
