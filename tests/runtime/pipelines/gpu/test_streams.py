"""Several sources on the real GPU or the emulated one."""

import pytest

from tests.support.footage import render_frame
from tests.support.samples import load_photo
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("preset", "options"),
    [("objects", {}), ("default", {}), ("default", {"box": (16, 40, 96, 120)})],
)
def test_sources_of_one_grid_run_as_one_batch(create_gpu_cut, monkeypatch, preset, options):
    sources = [
        [render_frame(index)[0] for index in range(3)],
        [load_photo("astronaut", (200, 120))] * 3,
        [load_photo("coffee", (160, 224))] * 3,
    ]
    cut, batch_sizes = create_gpu_cut(preset, size=96), []
    start_plan = cut.pipeline._start_plan
    monkeypatch.setattr(
        cut.pipeline,
        "_start_plan",
        lambda jobs, *rest: batch_sizes.append(len(jobs)) or start_plan(jobs, *rest),
    )
    results = list(cut.stream_many(sources, **options))
    assert batch_sizes[:2] == [2, 1]
    assert sum(batch_sizes) == len(results) == 9

    cpu_cut = create_gpu_cut(preset, size=96, device="cpu", engine="auto")
    for index, source in enumerate(sources):
        selected = [result for result in results if result.source_index == index]
        for actual, expected in zip(selected, cpu_cut.stream(source, **options), strict=True):
            assert actual.ids.tolist() == expected.ids.tolist()
            assert not len(expected) or compute_mask_iou(actual.mask, expected.mask) > 0.9


def test_propagation_leaves_features_on_device(create_gpu_cut, emulated_gpu):
    frames, masks = zip(*map(render_frame, range(3)), strict=True)
    upper_half = masks[0] & (masks[0].cumsum(0) < 30)  # no detection matches it
    follow = create_gpu_cut("objects", size=140).follower()
    follow(frames[0], mask=upper_half)
    emulated_gpu.max_download_bytes = 0
    results = [follow(frame) for frame in frames[1:]]
    assert [result.ids.tolist() for result in results] == [[1], [1]]
    assert compute_mask_iou(results[0].mask, upper_half) > 0.4
    assert 0 < emulated_gpu.max_download_bytes < 8_000  # the keys take 107 kB


def test_moving_object_matches_cpu(create_gpu_cut):
    frames = [render_frame(index)[0] for index in range(2)]
    options = {"size": 112, "refine": None}
    cpu_cut = create_gpu_cut("best", device="cpu", engine="auto", **options)
    results = create_gpu_cut("best", **options).video(frames)
    for actual, expected in zip(results, cpu_cut.video(frames), strict=True):
        assert compute_mask_iou(actual.mask, expected.mask) > 0.9
