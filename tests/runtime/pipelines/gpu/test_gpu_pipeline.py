"""The GPU pipeline end to end, on the real GPU or the emulated one."""

import numpy as np
import pytest
from PIL import Image

from tests.support.footage import render_frame
from tests.support.samples import (
    BACKBONE,
    get_data_path,
    load_golden_answers,
    load_photo,
    unpack_mask,
)
from tokencut_rt import TokenCutError
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

pytestmark = pytest.mark.slow

CPU_SETTINGS = {"device": "cpu", "engine": "auto"}
IMAGE_NAMES = ["astronaut", "coffee", "chelsea", "rocket"]


def assert_equal_detections(actual, expected):
    np.testing.assert_array_equal(actual.xyxy, expected.xyxy)
    np.testing.assert_array_equal(actual.mask, expected.mask)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=2e-3)


def test_paper_masks_match_reference(create_gpu_cut, cupy):
    cut, matches = create_gpu_cut("paper"), []
    for image, answer in load_golden_answers("tokencut", every=25)[: 30 if cupy.__spec__ else 4]:
        actual, expected = cut(image), unpack_mask(answer["mask_hex"], answer["grid_hw"])
        matches.append(
            (actual.patch_masks[0] == expected).all()
            and actual.xyxy.tolist() == [answer["box_xyxy"]]
        )
    # The float16 weights from `make gpu-pack` occasionally change a patch.
    assert np.mean(matches) >= (1 if BACKBONE == "dino-s16" else 0.8)


def test_mixed_size_images_match_cpu(create_gpu_cut, cupy, cut):
    """Use one image of each size on a real GPU, and only the first 8 sizes on the emulator."""
    by_size = {}
    for path in sorted(get_data_path("data", "unlabelled").glob("*.jpg")):
        with Image.open(path) as image:
            by_size.setdefault(image.size, path)
    paths = list(by_size.values())[: None if cupy.__spec__ else 8]
    for actual, expected in zip(create_gpu_cut().map(paths), cut.map(paths), strict=True):
        assert_equal_detections(actual, expected)


def test_replays_match_cpu_and_preserve_earlier_results(create_gpu_cut, cut):
    gpu_cut = create_gpu_cut()
    gpu_cut.warmup((240, 240), batches=False)
    results = [gpu_cut(load_photo(name)) for name in IMAGE_NAMES[:3]]
    for name, actual in zip(IMAGE_NAMES[:3], results, strict=True):
        assert_equal_detections(actual, cut(load_photo(name)))
    assert gpu_cut.pipeline.replayed == (gpu_cut.engine.name != "onnxruntime")


def test_pytorch_capture_works_in_inference_mode(create_gpu_cut):
    torch = pytest.importorskip("torch")
    frame = load_photo("coffee", (90, 120))
    expected = create_gpu_cut(size="native", **CPU_SETTINGS)(frame)
    gpu_cut = create_gpu_cut(size="native", engine="torch")
    with torch.inference_mode():
        gpu_cut(frame), gpu_cut(frame)
    assert_equal_detections(gpu_cut(frame), expected)
    assert gpu_cut.pipeline.replayed


@pytest.mark.parametrize("size_hw", [(1, 1), (40, 90), (233, 251), (300, 1400)])
def test_resized_and_padded_frames_match_cpu(create_gpu_cut, cut, size_hw):
    frame = load_photo("coffee", size_hw)
    assert_equal_detections(create_gpu_cut()(frame[:, :, ::-1].copy(), color="bgr"), cut(frame))


def test_blank_frame_has_no_object_except_in_paper_preset(create_gpu_cut):
    blank = np.zeros((224, 224), np.uint8)
    assert len(create_gpu_cut()(blank)) == 0
    assert create_gpu_cut("paper")(blank).xyxy.tolist() == [[0, 0, 224, 224]]


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "lobpcg"},
        {"split": "kmeans"},
        {"split": "em"},
        {"split": "energy"},
        {"method": "lost"},
        {"method": "found"},
        {"prior": "unioncut"},
        {"max_objects": 3, "prior": None},
    ],
    ids=str,
)
def test_array_path_matches_cpu(create_gpu_cut, settings):
    expected = create_gpu_cut(**settings, size=176, **CPU_SETTINGS)(load_photo())
    assert_equal_detections(create_gpu_cut(**settings, size=176)(load_photo()), expected)


@pytest.mark.parametrize("method", ["crf", "bilateral"])
def test_refinement_matches_cpu(create_gpu_cut, cupy, method):
    frame = load_photo("coffee", (96, 128))
    expected = create_gpu_cut(refine=method, **CPU_SETTINGS)(frame)
    for image in (frame, cupy.asarray(frame)):
        assert (create_gpu_cut(refine=method)(image).mask != expected.mask).mean() < 0.002


@pytest.mark.parametrize(
    ("method", "options"),
    [("video", {}), ("video", {"fusion": "min"}), ("stream", {}), ("stream", {"motion": True})],
    ids=str,
)
def test_video_and_stream_match_cpu(create_gpu_cut, method, options):
    frames = [render_frame(index)[0] for index in range(3)]
    cuts = create_gpu_cut(size=128), create_gpu_cut(size=128, **CPU_SETTINGS)
    for actual, expected in zip(
        *(getattr(cut, method)(frames, **options) for cut in cuts), strict=True
    ):
        assert compute_mask_iou(actual.mask, expected.mask) > 0.9


def test_map_batches_and_keeps_order(create_gpu_cut, cut, tmp_path):
    frames = [load_photo(name, (224, width)) for name in IMAGE_NAMES[:3] for width in (96, 128)]
    gpu_cut = create_gpu_cut()
    results = list(
        gpu_cut.map([*frames[:3], tmp_path / "missing.jpg", *frames[3:]], return_errors=True)
    )
    assert "missing.jpg" in str(results.pop(3))
    for frame, actual in zip(frames, results, strict=True):
        assert_equal_detections(actual, cut(frame))


def test_map_copies_frames_from_reused_buffer(create_gpu_cut, cut):
    def iter_frames(buffer):
        for name in IMAGE_NAMES:
            buffer[...] = load_photo(name)
            yield buffer

    for name, actual in zip(
        IMAGE_NAMES, create_gpu_cut().map(iter_frames(load_photo().copy())), strict=True
    ):
        assert_equal_detections(actual, cut(load_photo(name)))


def test_device_frames_of_any_layout_match_cpu(create_gpu_cut, cupy, cut):
    gpu_cut, expected = create_gpu_cut(), cut(load_photo())
    planar = cupy.asarray(load_photo().transpose(2, 0, 1).copy()).transpose(1, 2, 0)
    for frame in (cupy.asarray(load_photo()), planar, cupy.asarray(load_photo() / 255)):
        assert_equal_detections(gpu_cut(frame), expected)
    device_result = gpu_cut(cupy.asarray(load_photo()[:, :, ::-1].copy()), color="bgr").to_gpu()
    assert isinstance(device_result.masks, cupy.ndarray)
    np.testing.assert_array_equal(device_result.masks.get(), expected.masks)
    assert device_result.to_dict()["objects"][0]["xyxy"] == expected.xyxy[0].tolist()
    assert_equal_detections(cut(planar), expected)


def test_device_frame_is_read_after_caller_stream_writes_it(create_gpu_cut, cupy, cut):
    gpu_cut, runtime = create_gpu_cut(), cupy.cuda.runtime
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source, frame = cupy.asarray(load_photo()), cupy.zeros(load_photo().shape, np.uint8)
        gpu_cut(frame), gpu_cut(frame)
        runtime.memcpyAsync(
            frame.data.ptr, source.data.ptr, frame.nbytes, runtime.memcpyDefault, stream.ptr
        )
        assert_equal_detections(gpu_cut(frame), cut(load_photo()))


def assert_close_detections(actual, expected):
    assert len(actual) == len(expected) > 0
    assert min(map(compute_mask_iou, actual.masks, expected.masks)) > 0.97
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=0.02)


def test_detector_matches_cpu(create_gpu_cut, cupy):
    settings = {"size": 140, "min_confidence": 0.2}
    gpu_cut, cpu_cut = (
        create_gpu_cut("objects", **settings),
        create_gpu_cut("objects", **settings, **CPU_SETTINGS),
    )
    frames = [
        load_photo("coffee", (96, 128)),
        load_photo("astronaut", (96, 128)),
        load_photo("chelsea", (100, 130)),
    ]
    gpu_cut.warmup((128, 96), batches=False)
    unbatched = [gpu_cut(frame) for frame in frames]
    for frame, actual, batched in zip(frames, unbatched, gpu_cut.map(frames), strict=True):
        assert_close_detections(actual, cpu_cut(frame))
        assert_close_detections(batched, actual)
    assert_close_detections(gpu_cut(frames[0], point=(60, 40)), cpu_cut(frames[0], point=(60, 40)))
    for cut in (gpu_cut, cpu_cut):
        cut.configure(ignore=(0, 0, 20, 96))
    assert_close_detections(gpu_cut(frames[0]), cpu_cut(frames[0]))


@pytest.mark.parametrize("preset", ["default", "objects"])
def test_cupy_engine_supports_capture_and_batches(create_gpu_cut, cupy, preset):
    size_hw = (240, 320) if cupy.__spec__ else (48, 64)
    frames = [load_photo(name, size_hw) for name in IMAGE_NAMES[:2]]
    settings = {"size": "native", "min_confidence": 0, "max_objects": 1}
    gpu_cut = create_gpu_cut(preset, engine="cupy", precision="fp16", **settings)
    cpu_cut = create_gpu_cut(preset, **settings, **CPU_SETTINGS)
    unbatched = [gpu_cut(frame) for frame in frames]
    assert gpu_cut.pipeline.replayed
    for frame, actual, batched in zip(frames, unbatched, gpu_cut.map(frames), strict=True):
        assert_close_detections(actual, cpu_cut(frame))
        assert_close_detections(batched, actual)


def test_configure_matches_cpu(create_gpu_cut):
    gpu_cut, cpu_cut = create_gpu_cut(size=128), create_gpu_cut(size=128, **CPU_SETTINGS)
    for change in ({}, {"max_objects": 2}, {"roi": (20, 10, 230, 240)}, {"ignore": (0, 0, 60, 60)}):
        gpu_cut.configure(**change)
        cpu_cut.configure(**change)
        assert_equal_detections(gpu_cut(load_photo()), cpu_cut(load_photo()))


@pytest.mark.gpu
def test_pytorch_cuda_tensor_matches_cpu(create_gpu_cut, cupy, cut):
    if cupy.__spec__ is None:
        pytest.skip("requires a real GPU")
    tensor = pytest.importorskip("torch").tensor(load_photo()).cuda()
    assert_equal_detections(create_gpu_cut()(tensor), cut(load_photo()))


@pytest.mark.gpu
def test_real_gpu_recovers_from_out_of_memory(create_gpu_cut, cupy, cut):
    if cupy.__spec__ is None:
        pytest.skip("requires a real GPU")
    gpu_cut = create_gpu_cut()
    gpu_cut.engine.gpu.pool.set_limit(size=1)
    with pytest.raises(TokenCutError, match="out of memory"):
        gpu_cut(load_photo("coffee", (640, 640)))
    gpu_cut.engine.gpu.pool.set_limit(size=0)
    assert_equal_detections(gpu_cut(load_photo()), cut(load_photo()))
