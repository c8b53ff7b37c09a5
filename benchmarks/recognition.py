"""Recognition from examples: `python -m benchmarks.recognition [accuracy] [time]`."""

import time

import numpy as np

from benchmarks.common import create_cpu_cut, get_data_directory, load_sample_image, run_sections
from benchmarks.host_time_worker import open_replaying_cut
from tokencut_rt import Gallery
from tokencut_rt.evaluation.datasets import open_dataset
from tokencut_rt.evaluation.naming import NamingScorer, score_drawn_galleries
from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.models.detector import SHIPPED_BACKBONE
from tokencut_rt.models.gallery_file import Example

_MIN_IMAGES = 7  # of a class, so that every example count has the same 17 classes
_EXAMPLE_COUNT = 1000
_CLASS_COUNTS = 10, 200, 1000
_ROUND_COUNT, _FRAMES_PER_ROUND = 10, 30


def measure_accuracy() -> dict[str, object]:
    """Score all of voc-instances, then its halves. The thresholds were chosen on the odd images."""
    dataset = open_dataset(get_data_directory() / "voc-instances")
    scorer = NamingScorer(create_cpu_cut(preset="objects", precision="fp32"), dataset, 1)
    for error in filter(None, scorer.run()):
        raise error
    objects, results = scorer.get_objects(), {}
    names, images = objects[0].class_names, objects[0].image_indices
    pool = objects[0].select_objects([len(set(images[names == n])) >= _MIN_IMAGES for n in names])
    for example_count in (1, 3, 5):
        for name, parities in (("all", (0, 1)), ("even", (0,)), ("odd", (1,))):
            queries = (o.select_objects(np.isin(o.image_indices % 2, parities)) for o in objects)
            scores = score_drawn_galleries(SHIPPED_BACKBONE, pool, example_count, *queries)
            results[f"{example_count} examples, {name}"] = {
                metric: round(score, 1) for metric, score in scores.items()
            }
    return results


def measure_time() -> dict[str, object]:
    """Return the time of a replayed 640 x 480 frame with 1,000 examples, over that with no gallery."""
    cut = open_replaying_cut("objects")
    images = {name: load_sample_image((480, 640), name) for name in ("coins", "coffee")}
    rows = np.vstack([cut(image).descriptors for image in images.values()])
    rows = np.resize(rows, (_EXAMPLE_COUNT, rows.shape[1]))
    tokens = rows[:, :-COLOUR_BIN_COUNT]
    tokens *= np.random.default_rng(0).uniform(
        0.2, 1.8, tokens.shape
    )  # so that none is a duplicate
    galleries = {"no gallery": None} | {
        f"{count} classes": Gallery(
            examples=[Example(str(i % count), None, (), row) for i, row in enumerate(rows)]
        )
        for count in _CLASS_COUNTS
    }
    results = {}
    for image_name, image in images.items():
        samples = {name: [] for name in galleries}
        for name, gallery in list(galleries.items()) * _ROUND_COUNT:
            cut.configure(gallery=gallery)
            for _ in range(_FRAMES_PER_ROUND):
                start = time.perf_counter()
                found = cut(image)
                _ = found.xyxy, found.class_names
                samples[name].append(time.perf_counter() - start)
        medians = {name: float(np.median(seconds)) for name, seconds in samples.items()}
        plain_seconds = medians.pop("no gallery")
        ratios = {name: round(seconds / plain_seconds, 2) for name, seconds in medians.items()}
        plain = {"objects": len(found), "milliseconds": round(1e3 * plain_seconds, 3)}
        results[image_name] = plain | ratios
    return results


if __name__ == "__main__":
    run_sections("recognition", {"accuracy": measure_accuracy, "time": measure_time})
