from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.labelling.helpers import list_files
from tests.support.samples import load_photo
from tokencut_rt.io.sinks.outputs import OutputDirectory
from tokencut_rt.labelling.dataset import Dataset
from tokencut_rt.labelling.journal import JournalEntry, open_journal
from tokencut_rt.labelling.split import split_dataset, split_frames


def list_val_indices(directory, frames):
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index}.jpg")
    names = list_files(directory)
    with open_journal(directory) as journal, OutputDirectory(directory, "label") as outputs:
        journal.record_scan((name, "1 1") for name in names)
        journal.apply_scan()
        journal.record_entries(JournalEntry(name, "{}", None) for name in names)
        split_dataset(Dataset(journal, outputs, directory), 0.1)
        return sorted(
            int(i.location.stem) for i in journal.iter_images() if i.target_subset == "val"
        )


def test_directory_of_frames_is_split_at_a_scene_cut(tmp_path):
    scenes = ["coffee"] * 33 + ["chelsea"] * 7
    frames = [load_photo(name, (48, 100))[:, i : i + 60] for i, name in enumerate(scenes)]
    assert list_val_indices(tmp_path, frames) == list(range(33, 40))


def test_unrelated_images_are_split_evenly(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)
    assert np.diff(list_val_indices(tmp_path, images)).min() > 2


@pytest.mark.parametrize(("fraction", "val_count"), [(0, 0), (0.001, 1), (0.1, 10), (0.9, 90)])
def test_uniform_video_ends_with_requested_fraction(fraction, val_count):
    subsets = split_frames([None] * 100, fraction, lambda *_: 0.01)
    assert subsets == ["train"] * (100 - val_count) + ["val"] * val_count


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=4, max_size=40), st.floats(0.01, 0.99), st.data())
def test_added_frames_keep_subsets_and_extend_the_validation_block(distances, fraction, data):
    def measure_distance(*indices):
        return distances[min(indices)]

    indices = sorted(data.draw(st.sets(st.sampled_from(range(len(distances))), min_size=2)))
    first = split_frames([None] * len(indices), fraction, measure_distance)
    assert [subset for subset, _ in groupby(first)] == ["train", "val"]
    known = dict(zip(indices, first, strict=True))
    second = split_frames([*map(known.get, range(len(distances)))], fraction, measure_distance)
    assert [second[index] for index in indices] == first
    assert [subset for subset, _ in groupby(second)].count("val") <= 1 + (indices[0] > 0)
