"""Tests that require the emulator: counts of launches, copies and builds, and TensorRT failures.

The backbone is a tiny random one, and the CPU with the same backbone is the oracle.
"""

import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.support import fake_tensorrt
from tests.support.footage import render_frame
from tests.support.samples import get_data_path, load_photo
from tests.support.tiny_vit import save_tiny_vit
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.kernels.cuda.program import Program
from tokencut_rt.runtime.engines import onnxruntime_core, selection, tensorrt
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry

FRAME = load_photo("astronaut", (90, 120))
SIZE_WH = (120, 90)
ONE_REPLAY = {"enqueued": 1, "replayed": 1, "synchronised": 1}  # the enqueued work is the upload
ALLOCATIONS = "allocated", "freed", "cudaMalloc", "cudaFree", "cudaHostAlloc", "cudaFreeHost"


@pytest.fixture
def trt(request, emulated_gpu, monkeypatch):
    return fake_tensorrt.install_emulator(monkeypatch, getattr(request, "param", "11"))


@pytest.fixture
def create_cut(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENCUT_CACHE", str(tmp_path / "cache"))
    defaults = {"engine": "tensorrt", "precision": "fp32", "size": "native"}
    defaults["backbone"] = save_tiny_vit(tmp_path)
    return lambda **settings: TokenCut(**defaults | settings)


@pytest.fixture
def create_cpu_cut(create_cut):
    return lambda **settings: create_cut(engine="openvino", device="cpu", **settings)


@pytest.fixture
def expected(create_cpu_cut):
    xyxy = get_boxes(create_cpu_cut())
    assert xyxy
    return xyxy


def get_boxes(cut, image=FRAME):
    return cut(image).xyxy.tolist()


def map_boxes(cut, images):
    return [result.xyxy.tolist() for result in cut.map(images)]


def count_gpu_calls(emulated_gpu, work):
    emulated_gpu.counts.clear()
    work()
    return {name: count for name, count in emulated_gpu.counts.items() if name != "copied bytes"}


@pytest.mark.parametrize("trt", ["10.3", "11", "rtx"], indirect=True)
def test_tensorrt_calls_match_real_bindings(trt, create_cut, expected):
    rtx = trt.__name__ == "tensorrt_rtx"
    for _ in range(2):  # the second time from the cache
        cut = create_cut(precision="auto")
        assert str(cut.engine) == "tensorrt fp16 on cuda:0"
        assert [get_boxes(cut) for _ in range(3)] == [expected] * 3
        assert cut.pipeline.replayed != rtx  # its dynamic-shape plan compiles lazily
        cut.warmup(SIZE_WH)
        assert get_boxes(cut) == expected
        assert cut.pipeline.replayed
        assert map_boxes(cut, [FRAME] * 2) == [expected] * 2
        assert trt.counts["built"] == 3  # for single frames, for batches, and for this size
    assert trt.counts["scratch resizing"] == (not trt.__version__.startswith("10.3"))
    assert trt.counts["workspace bytes"] == 2**31
    assert trt.counts["timing cache bytes"] == (0 if rtx else 2)
    assert trt.counts["kernels loaded"] == (3 if rtx else 0)
    trt.faults.add("parse")
    with pytest.raises(TokenCutError, match="an unknown operator"):
        create_cut()


@pytest.mark.parametrize("refine", [None, pytest.param("crf", marks=pytest.mark.slow)])
def test_warm_frame_takes_one_replay_and_one_synchronisation(
    trt, emulated_gpu, create_cut, create_cpu_cut, refine
):
    cut, frame = create_cut(refine=refine), load_photo("coffee", (45, 60))
    cut.warmup((60, 45), batches=False)
    assert count_gpu_calls(emulated_gpu, lambda: cut(frame)) == ONE_REPLAY
    result = cut(frame)
    assert result.mask.any()
    assert (result.mask != create_cpu_cut(refine=refine)(frame).mask).mean() < 0.002
    assert {"tokencut.backbone", "tokencut.eigenvector"} <= set(emulated_gpu.nvtx_ranges)


@pytest.mark.slow
def test_detector_frame_takes_one_replay_and_downloads_only_candidates(
    emulated_gpu, create_gpu_cut
):
    cut, frame = create_gpu_cut("objects", size=140), load_photo("coffee", (96, 128))
    cut.warmup((128, 96), batches=False)
    emulated_gpu.max_download_bytes = 0
    assert count_gpu_calls(emulated_gpu, lambda: cut(frame)) == ONE_REPLAY
    assert emulated_gpu.counts["copied bytes"] < frame.nbytes + 200_000
    assert not emulated_gpu.max_download_bytes

    for min_confidence in (0.05, 0.9):
        cut.configure(min_confidence=min_confidence)
        assert count_gpu_calls(emulated_gpu, lambda: cut(frame)) == ONE_REPLAY
    assert not emulated_gpu.max_download_bytes

    outputs = cut.pipeline.run_engine(cut.pipeline.create_job(Frame(frame), Stopwatch()))
    assert cut.pipeline.replayed
    assert "kernels" in outputs
    assert not emulated_gpu.max_download_bytes
    cut(load_photo("chelsea", (96, 128)))  # overwrites the plan's buffers
    for name, expected in cut.engine.run(Frame(frame).to_rgb((112, 140))[None]).items():
        np.testing.assert_allclose(outputs[name], expected[0], atol=1e-3)


def test_configure_keeps_graph_unless_tau_changes(trt, emulated_gpu, create_cut):
    for tau, keeps_graph in ((0.2, True), (None, False)):  # with no prior, MaskCut lowers tau
        cut = create_cut(tau=tau)
        cut(FRAME), cut(FRAME)
        cut.configure(min_confidence=0.01)
        assert count_gpu_calls(emulated_gpu, partial(cut, FRAME)) == ONE_REPLAY
        cut.configure(max_objects=2)
        cut(FRAME)
        assert cut.pipeline.replayed == keeps_graph


def test_gpu_result_paints_masks_without_full_size_transfer(trt, emulated_gpu, create_cut):
    found = create_cut(max_objects=2)(FRAME)
    emulated_gpu.max_download_bytes = 0
    on_gpu = found.to_gpu()
    arrays = {name: getattr(on_gpu, name) for name in ("masks", "mask", "labels")}
    assert (emulated_gpu.counts["paint_masks"], emulated_gpu.counts["paint_priorities"]) == (1, 2)
    assert not emulated_gpu.max_download_bytes
    for name, array in arrays.items():
        np.testing.assert_array_equal(array.get(), getattr(found, name), strict=True)
    np.testing.assert_array_equal(on_gpu[-1].mask.get(), found.masks[-1])


def test_stages_are_timed_only_with_profile(trt, create_cut):
    cut = create_cut()
    assert set(cut(FRAME).timings) == {"load", "gpu", "total"}
    cut.pipeline.profile = True
    for _ in range(3):
        timings = cut(FRAME).timings
        assert all(timings[stage] > 0 for stage in ("upload", "backbone", "graph", "eigenvector"))
    assert cut.pipeline.replayed


def test_device_frames_reuse_graph_without_copy(trt, emulated_gpu, create_cut, expected):
    cut, frame = create_cut(), sys.modules["cupy"].asarray(FRAME)
    dlpack_frame = SimpleNamespace(__dlpack_device__=lambda: (2, 0), fake_array=frame)
    cut.warmup(SIZE_WH, batches=False)
    assert count_gpu_calls(emulated_gpu, lambda: cut(dlpack_frame)) == ONE_REPLAY
    assert emulated_gpu.counts["copied bytes"] < FRAME.nbytes / 20
    assert get_boxes(cut, dlpack_frame) == expected


def test_keys_are_not_downloaded(trt, emulated_gpu, create_cut):
    cut = create_cut(solver="lobpcg", split="energy")
    emulated_gpu.max_download_bytes = 0
    result = cut(FRAME)
    assert emulated_gpu.max_download_bytes == result.attention.nbytes


@pytest.mark.parametrize(
    "work",
    [
        lambda create_cut: create_cut(max_objects=3)(FRAME),
        lambda create_cut: create_cut(method="lost")(FRAME),
        lambda create_cut: list(
            create_cut(size=64).video([render_frame(index)[0] for index in range(3)])
        ),
        lambda create_cut: list(
            create_cut(size=64).stream([render_frame(i)[0] for i in range(3)], motion=True)
        ),
    ],
    ids=["several objects", "lost", "video", "motion"],
)
def test_every_mode_solves_in_one_launch(trt, emulated_gpu, create_cut, work):
    counts = count_gpu_calls(emulated_gpu, lambda: work(create_cut))
    assert counts["lanczos_solve"]
    assert not counts.keys() & {"bit_product", "lanczos_step"}


def test_map_submits_next_batch_before_waiting(trt, emulated_gpu, create_cut):
    results = create_cut().map([load_photo("coffee", (32, 32))] * 32)
    next(results)
    assert trt.contexts[16, 644, 644, 3] == 2
    assert [shape[0] for shape in trt.runs].count(16) == 1


@pytest.mark.slow
def test_mixed_sizes_fill_batches_without_reallocation(trt, emulated_gpu, create_cut):
    sizes = []
    for path in sorted(get_data_path("data", "unlabelled").glob("*.jpg")):
        with Image.open(path) as image:
            sizes.append(image.size)
    pixels = np.zeros((640, 640, 3), np.uint8)
    images = [pixels[:height, :width] for width, height in sizes]
    cut = create_cut(size="auto")
    map_boxes(cut, [FRAME] * 2)  # validating the batch engine requires running kernels
    emulated_gpu.runs_kernels = False
    trt.runs.clear()
    unseen = {Geometry.from_source_size(image.shape[:2], "auto", 16).grid_hw for image in images}
    assert len(set(sizes)) > 5 * len(unseen) > 100
    for result in cut.map(images + images[::-1]):
        if result.geometry.grid_hw in unseen:
            unseen.remove(result.geometry.grid_hw)
            emulated_gpu.counts.clear()
    assert not emulated_gpu.counts.keys() & ALLOCATIONS
    assert np.mean([shape[0] for shape in trt.runs]) >= 8
    assert max(trt.contexts.values()) == 2
    assert trt.counts["built"] == 2


def test_batch_accepts_mixed_sizes_of_one_grid(trt, create_cut, create_cpu_cut):
    images = [
        load_photo("astronaut", size_hw) for size_hw in ((81, 113), (96, 128), (30, 40), (90, 120))
    ]
    cut = create_cut()
    for result, oracle in zip(cut.map(images), create_cpu_cut().map(images), strict=True):
        np.testing.assert_allclose(result.attention, oracle.attention, atol=1e-5)
        assert result.xyxy.tolist() == oracle.xyxy.tolist()
    assert trt.runs[-2:] == [(3, 96, 128, 3), (1, 32, 48, 3)]


def test_buffers_stop_growing_and_close_frees_them(trt, emulated_gpu, create_cut):
    with create_cut() as cut:
        pool, sizes = cut.engine.gpu.pool, [(32, width) for width in range(8, 72, 7)]
        for size_hw in sizes * 2:
            cut(load_photo("coffee", size_hw))
        counts = count_gpu_calls(
            emulated_gpu, lambda: [cut(load_photo("coffee", hw)) for hw in sizes]
        )
        assert not counts.keys() & ALLOCATIONS
        assert pool.total_bytes() > 0
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("motion", [False, True])
def test_nothing_is_built_after_warmup(trt, emulated_gpu, create_cut, motion):
    cut, frames = create_cut(size=64), [render_frame(index)[0] for index in range(4)]
    cut.warmup(frames[0].shape[1::-1], batches=not motion, motion=motion)
    before = trt.counts["built"], Counter(trt.contexts)
    list(cut.stream(frames, motion=True))
    if not motion:
        map_boxes(cut, frames * 9)
    assert (trt.counts["built"], trt.contexts) == before


@pytest.mark.parametrize("fault", ["build batch", "first image only"])
def test_failed_batch_engine_is_cached_and_disables_batching(
    trt, create_cut, create_cpu_cut, caplog, fault
):
    images = [load_photo(name, (45, 60)) for name in ("astronaut", "coffee", "rocket")]
    oracle = map_boxes(create_cpu_cut(), images)
    first = create_cut()
    trt.faults.add(fault)
    assert map_boxes(first, images) == map_boxes(first, images) == oracle
    assert len(first.pipeline.compute_keys(images)) == 3
    assert caplog.text.count("batching is disabled") == 1
    trt.faults.clear()
    assert map_boxes(create_cut(), images) == oracle
    assert trt.counts["built"] == 2
    assert "To try again, delete" in caplog.text


def test_failed_fixed_shape_engine_falls_back_to_dynamic(trt, create_cut, expected, caplog):
    trt.faults.add("build fixed")
    cut = create_cut()
    cut.warmup(SIZE_WH, batches=False)
    assert get_boxes(cut) == expected
    assert cut.pipeline.replayed
    assert "the slower dynamic-shape engine is used" in caplog.text


def test_unconverged_kernel_falls_back_to_array_path(
    trt, emulated_gpu, create_cut, create_cpu_cut, monkeypatch
):
    def launch_with_few_steps(
        self, name, grid, threads, *arguments, launch=Program.launch_kernel, **keywords
    ):
        if name == "lanczos_solve":
            arguments = (*arguments[:-3], 3, *arguments[-2:])
        launch(self, name, grid, threads, *arguments, **keywords)

    monkeypatch.setattr(Program, "launch_kernel", launch_with_few_steps)
    np.testing.assert_allclose(
        create_cut()(FRAME).attention, create_cpu_cut()(FRAME).attention, atol=1e-5
    )
    assert emulated_gpu.counts["bit_product"]


@pytest.mark.parametrize(
    ("fault", "message"), [("enqueue", "could not run"), ("overflow", "not finite")]
)
def test_pipeline_recovers_after_failed_frame(trt, create_cut, expected, fault, message):
    cut = create_cut()
    trt.faults.add(fault)
    with pytest.raises(TokenCutError, match=message):
        cut(FRAME)
    trt.faults.clear()
    assert get_boxes(cut) == expected


def test_frames_run_uncaptured_after_capture_failure(trt, create_cut, expected, caplog):
    trt.faults.add("capture")
    cut = create_cut()
    assert [get_boxes(cut) for _ in range(3)] == [expected] * 3
    assert caplog.text.count("capture failed") == 1


def test_pipeline_recovers_after_out_of_memory(trt, emulated_gpu, create_cut, expected, caplog):
    cut = create_cut()
    map_boxes(cut, [load_photo("coffee", (16, 16))] * 2)
    emulated_gpu.memory_limit = emulated_gpu.used_bytes + 1_000_000
    with pytest.raises(TokenCutError, match="out of memory"):
        cut(load_photo("coffee", (640, 640)))
    assert get_boxes(cut) == expected
    assert map_boxes(cut, [FRAME] * 3) == [expected] * 3
    assert "exceeds GPU memory" in caplog.text


def test_incompatible_plan_is_rebuilt(trt, create_cut, expected):
    create_cut()
    trt.faults.add("incompatible plan")
    assert get_boxes(create_cut()) == expected
    assert trt.counts["built"] == 2


def test_device_setting_selects_only_that_gpu(trt, emulated_gpu, create_cut, expected):
    cupy = sys.modules["cupy"]
    second = create_cut(device="cuda:1")
    assert map_boxes(second, [FRAME] * 2) == [expected] * 2
    assert (second.engine.device, emulated_gpu.devices_in_use) == ("cuda:1", {1})

    cupy.cuda.runtime.setDevice(0)
    frame_on_gpu_0 = cupy.asarray(FRAME)
    results = list(second.map([FRAME, frame_on_gpu_0], return_errors=True))
    assert results[0].xyxy.tolist() == expected
    assert "device=0" in str(results[1])
    assert emulated_gpu.device == 0
    built = trt.counts["built"]
    create_cut(device=0)
    assert trt.counts["built"] == built + 1
    with pytest.raises(TokenCutError, match="shows 2 GPUs"):
        create_cut(device=2)


def test_engine_with_wrong_outputs_is_rejected(trt, create_cut, caplog):
    trt.faults.add("wrong keys")
    with pytest.raises(TokenCutError, match="differs from the float32 reference"):
        create_cut(precision="fp16")
    trt.faults.clear()
    assert create_cut(precision="auto").engine.precision == "fp32"
    assert "differs from the float32 reference" in caplog.text


def test_engine_with_wrong_outputs_at_camera_size_is_rejected(trt, create_cut, monkeypatch):
    monkeypatch.setattr(selection, "CAMERA_HW", (480, 640))
    trt.faults.add("wrong when large")
    with pytest.raises(TokenCutError, match="differs from the float32 reference"):
        create_cut()


def test_unfused_attention_is_reported(trt, create_cut, caplog):
    trt.faults.add("unfused")
    assert create_cut(precision="fp16").engine.attention_fused is False
    assert "did not fuse attention" in caplog.text


def test_auto_engine_warns_when_gpu_is_unused(trt, create_cut, caplog, monkeypatch):
    monkeypatch.setattr(selection, "GPU_ENGINES", (tensorrt.TensorRtEngine,))
    trt.faults.add("build")
    assert create_cut(engine="auto").engine.device == "cpu"
    assert "Emulated GPU is present but unused" in caplog.text
    assert "could not build" in caplog.text


def test_onnxruntime_binds_device_memory(emulated_gpu, create_cut, expected, monkeypatch):
    """The emulated GPU's memory is the host's, so the real CPU provider can replace CUDA."""
    pytest.importorskip("onnxruntime")
    onnxruntime = onnxruntime_core.import_onnxruntime()
    session, binding = onnxruntime.InferenceSession, onnxruntime.IOBinding

    class Session(session):
        def __init__(self, path, options, providers):
            assert providers == [("CUDAExecutionProvider", {"device_id": 0, "use_tf32": 0})]
            super().__init__(path, options, providers=["CPUExecutionProvider"])

        def get_providers(self):
            return ["CUDAExecutionProvider"]

    for name in ("bind_input", "bind_output"):

        def bind_on_host(self, tensor, device, *rest, bind=getattr(binding, name)):  # noqa: B008
            assert device == "cuda"
            bind(self, tensor, "cpu", *rest)

        monkeypatch.setattr(binding, name, bind_on_host)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(
        onnxruntime,
        "get_available_providers",
        lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"],
    )
    preloaded = []
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    cut = create_cut(engine="onnxruntime", device=0)
    assert preloaded
    assert [get_boxes(cut) for _ in range(3)] == [expected] * 3
    assert emulated_gpu.counts["replayed"] == 0
