"""A contact sheet for each cluster, with a uniform sample of its objects."""

import logging
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from PIL import Image

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.coco_annotations import JsonObject
from tokencut_rt.io.decoding.scaling import PixelRange, PixelScaler
from tokencut_rt.io.samples import ProgressCallback
from tokencut_rt.io.sinks.coco import decode_mask
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.labelling.categories import Categories, format_cluster_name
from tokencut_rt.labelling.clustering import Reservoir
from tokencut_rt.labelling.dataset import Dataset
from tokencut_rt.runtime.structures.contact_sheet import (
    Tile,
    render_contact_sheet,
    render_thumbnail,
)

log = logging.getLogger(__name__)

SHEET_DIRECTORY = "clusters"
_MAX_TILES = 32


def write_cluster_sheets(
    dataset: Dataset, pixel_range: PixelRange | None, progress: ProgressCallback
) -> None:
    """Write the sheets, one at a time. A sheet that a user edited is preserved."""
    categories = Categories(dataset.journal)
    names = categories.names[categories.named_count :]
    samples = [Reservoir[tuple[Path, JsonObject]](_MAX_TILES) for _ in names]
    for image, label in dataset.journal.iter_labelled():
        for class_id, annotation in categories.iter_objects(label):
            if (index := class_id - categories.named_count) >= 0:
                samples[index].add_item((dataset.get_input_path(image), annotation))
    for index in progress(range(len(names)), len(names), "drawing clusters"):
        file_name, sample = f"{SHEET_DIRECTORY}/{format_cluster_name(index)}.jpg", samples[index]
        title = f"{names[index]} ({sample.total_count} objects)"
        thumbnails = _render_thumbnails(sample.items, pixel_range)
        tiles = [Tile(thumbnail, (title, name), index + 1) for thumbnail, name in thumbnails]
        if tiles and not dataset.outputs.find_conflict(file_name):
            with dataset.replace_file(file_name) as path:
                render_contact_sheet(tiles).save(path, quality=90)


def _render_thumbnails(
    objects: Iterable[tuple[Path, JsonObject]], pixel_range: PixelRange | None
) -> Iterator[tuple[Image.Image, str]]:
    """Yield the thumbnail and the file name of each (image path, annotation) of `objects`."""
    for path, group in groupby(sorted(objects, key=itemgetter(0)), itemgetter(0)):
        try:
            rgb = to_frame(path, scaler=PixelScaler(pixel_range)).to_rgb()
        except TokenCutError as error:
            log.warning("%s is not on its contact sheet: %s", path, error)
            continue
        for _, annotation in group:
            left, top, width, height = annotation["bbox"]
            if (mask := decode_mask(annotation["segmentation"]) > 0).shape == rgb.shape[:2]:
                box, window = (
                    (left, top, left + width, top + height),
                    np.s_[top : top + height, left : left + width],
                )
                yield render_thumbnail(rgb, box, mask[window]), path.name
