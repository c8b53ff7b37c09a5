import struct
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy.ndimage import binary_erosion

from tests.support.footage import render_frame
from tests.support.samples import get_data_path, make_clustered_keys, unpack_bit_matrix
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.io.sources.flow_files import create_flow_reader
from tokencut_rt.io.sources.recordings import read_recording
from tokencut_rt.kernels.cpu import CpuKernels
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.video.flow.estimators import create_dis_estimator, load_onnx_estimator
from tokencut_rt.runtime.video.flow.fusion import FUSIONS, build_fused_graph
from tokencut_rt.runtime.video.flow.visualisation import draw_flow
from tokencut_rt.runtime.video.offline import windows
from tokencut_rt.runtime.video.offline.boundary import trim_boundary

FRAMES, MASKS = zip(*map(render_frame, range(5)), strict=True)


def compute_min_iou(results, masks=MASKS):
    return min(
        compute_mask_iou(result.mask, mask) for result, mask in zip(results, masks, strict=True)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fusion": "appearance"},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"graph": "frame"},
                {"window": 3, "gap": 2},
                {"gap": 20, "flow": "dis-fine"},
            )
        ),
    ],
    ids=str,
)
def test_video_segments_moving_object(small_cut, options):
    results = list(small_cut.video(FRAMES, **options))
    assert [result.frame_number for result in results] == list(range(5))
    assert all(result.ids.tolist() == [1] for result in results)
    assert compute_min_iou(results) > 0.55


@pytest.mark.slow
def test_crf_refinement_improves_video_masks():
    assert compute_min_iou(TokenCut(size=224, refine="crf").video(FRAMES)) > 0.9


@pytest.mark.parametrize("fusion", FUSIONS)
def test_fused_graph_matches_dense_reference(fusion):
    keys, flow_keys = (make_clustered_keys(70, seed) * np.float32(seed) for seed in (1, 5))
    appearance_cosines, flow_cosines = (
        (k @ k.T) / np.outer(*[np.linalg.norm(k, axis=1)] * 2) for k in (keys, flow_keys)
    )
    cosines = {
        "mean": (appearance_cosines + flow_cosines) / 2,
        "min": np.minimum(appearance_cosines, flow_cosines),
        "max": np.maximum(appearance_cosines, flow_cosines),
        "appearance": appearance_cosines,
        "flow": flow_cosines,
    }
    graph = build_fused_graph(CpuKernels(), np.split(keys, 2), np.split(flow_keys, 2), fusion, 0.3)
    assert (unpack_bit_matrix(graph.bits) == (cosines[fusion] > 0.3)).all()
    assert (graph.counts == unpack_bit_matrix(graph.bits).sum(1)).all()


def make_flipping_selector(flips):
    """Return a `select_foreground` that inverts the partition of each window where `flips` is True."""
    flips = iter(flips)

    def select_and_flip(*arguments, select_foreground=windows.select_foreground):
        mask, vector = select_foreground(*arguments)
        return (~mask, -vector) if next(flips) else (mask, vector)

    return select_and_flip


@pytest.mark.slow
def test_window_overlap_corrects_flipped_cut_without_prior(monkeypatch):
    monkeypatch.setattr(windows, "select_foreground", make_flipping_selector([False, True, False]))
    assert compute_min_iou(TokenCut(size=224, prior=None).video(FRAMES, window=2)) > 0.55


def test_flipped_window_does_not_propagate_with_prior(small_cut, monkeypatch):
    monkeypatch.setattr(windows, "select_foreground", make_flipping_selector([True, False, False]))
    results = list(small_cut.video(FRAMES, window=2, fusion="appearance"))
    assert compute_min_iou(results[2:], MASKS[2:]) > 0.55


@pytest.mark.slow
@pytest.mark.parametrize("start_frame", [210, 870])
def test_static_bottles_are_detected_despite_moving_shadow(cut, start_frame):
    pytest.importorskip("av")
    clip = read_recording(get_data_path("data", "video", "bottle-detection.mp4"))
    for result in cut.video([frame.rgb for frame in islice(clip, start_frame, start_frame + 4)]):
        assert result.mask[200, [320, 550]].all()
        assert result.mask.mean() < 0.2


@given(
    arrays(bool, (6, 7)),
    arrays(np.float32, (6, 7), elements=st.floats(-2, 2, width=32)),
    st.floats(0.01, 0.99),
)
def test_margin_removes_only_boundary_patches(mask, scores, margin):
    trimmed = trim_boundary(mask[None], scores[None], margin)[0] > 0
    assert (trimmed <= mask).all()
    assert (trimmed >= binary_erosion(mask, border_value=1)).all()
    assert (trimmed >= mask & (scores > margin + 1e-6)).all()


def test_result_releases_image_when_next_result_is_requested(small_cut):
    results = small_cut.video(FRAMES[:2], fusion="appearance")
    first = next(results)
    assert first.plot().shape == FRAMES[0].shape
    next(results)
    with pytest.raises(TokenCutError, match="does not hold its image"):
        first.plot()


@pytest.mark.slow
def test_video_respects_roi_and_ignore():
    def add_second_object(frame):
        return np.hstack([frame, render_frame(0, sprite="motorcycle")[0]])

    cut = TokenCut(size=320, roi=(0, 16, 448, 160), ignore=(232, 32, 328, 128))
    results = list(cut.video(map(add_second_object, FRAMES[:3])))
    assert compute_min_iou(results, [np.hstack([mask, mask & False]) for mask in MASKS[:3]]) > 0.55


@pytest.mark.slow
def test_video_matches_davis_ground_truth(cut):
    frames, mask_paths = (
        sorted(get_data_path("data", "davis", kind, "480p/car-shadow").iterdir())[:5]
        for kind in ("JPEGImages", "Annotations")
    )
    masks = [np.asarray(Image.open(path).convert("L")) > 0 for path in mask_paths]
    assert compute_min_iou(cut.video(frames), masks) > 0.8


def test_video_reads_at_most_two_windows_ahead(small_cut):
    read_indices = []
    next(
        small_cut.video(
            (read_indices.append(i) or render_frame(i)[0] for i in range(1000)), window=3
        )
    )
    assert 4 <= len(read_indices) <= 7  # the flow of the next window is computed meanwhile


@pytest.mark.slow
@pytest.mark.parametrize(("level", "noise_sigma"), [(15, 5), (180, 6)])
def test_textureless_noisy_scene_has_no_motion_and_no_object(cut, level, noise_sigma):
    random = np.random.default_rng(0)
    frames = random.normal(level, noise_sigma, (2, 320, 576, 3)).clip(0, 255).astype(np.uint8)
    assert draw_flow(create_dis_estimator()(*frames, 0)) is None
    assert [len(result) for result in cut.video(frames)] == [0, 0]


@pytest.mark.slow
def test_compression_noise_of_fixed_camera_is_not_motion():
    pytest.importorskip("av")
    recording = islice(read_recording(get_data_path("data", "video", "car-detection.mp4")), 90)
    frames, flow = (
        [Frame(decoded.rgb).to_rgb((320, 576)) for decoded in recording],
        create_dis_estimator(),
    )
    moving = [draw_flow(flow(*pair, 0)) is not None for pair in pairwise(frames)]
    assert not any(moving[:50])  # the road is empty
    assert all(moving[54:85])  # a car crosses it


def test_draw_flow_ignores_noise_and_matches_middlebury_wheel():
    static_frames = [
        render_frame(0)[0] + np.random.default_rng(seed).integers(0, 6, (160, 224, 3), np.uint8)
        for seed in (0, 1)
    ]
    assert draw_flow(create_dis_estimator()(*static_frames, 0)) is None
    wheel = draw_flow(np.array([[(0, 0), (9, 0), (-9, 0), (0, 9), (4.5, 0)]], np.float32))
    np.testing.assert_allclose(
        wheel[0],
        [(255, 255, 255), (255, 0, 0), (0, 209, 255), (255, 229, 0), (255, 128, 128)],
        atol=1,
    )


@pytest.mark.parametrize("size_hw", [(1, 1), (20, 900)])
def test_blank_clip_of_extreme_shape_has_no_object(small_cut, size_hw):
    assert [len(result) for result in small_cut.video([np.zeros(size_hw, np.uint8)] * 2)] == [0, 0]


@pytest.mark.slow
def test_video_reads_flo_files_and_rejects_truncated_file(small_cut, tmp_path):
    for index, mask in enumerate(MASKS[:-1]):
        flow = (mask[::2, ::2, None] * np.array([1.5, 0])).astype("<f4")
        (tmp_path / f"{index * 5}.flo").write_bytes(
            b"PIEH" + struct.pack("<ii", 112, 80) + flow.tobytes()
        )
    np.testing.assert_array_equal(
        create_flow_reader(tmp_path)(*FRAMES[:2], 2)[80, 24:100], [(3, 0)] * 76
    )
    assert compute_min_iou(small_cut.video(FRAMES, flow=tmp_path)) > 0.5
    (tmp_path / "15.flo").write_bytes(b"PIEH" + struct.pack("<ii", 112, 80))
    with pytest.raises(TokenCutError, match=r"15\.flo"):
        list(small_cut.video(FRAMES, flow=tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[1,3,80,56] a, float[1,3,80,56] b", "d = Sub(b, a)", (51 * 4, 51 * 2)),
        (
            "float[1,6,H,W] pair",
            "a, b = Split<axis=1, num_outputs=2>(pair) d = Sub(b, a)",
            (0.2 * 224 / 256, 0.2 * 160 / 192),
        ),
    ],
    ids=["raft", "arflow"],
)
def test_onnx_flow_model_inputs_and_outputs_are_scaled(tmp_path, engine, inputs, body, expected):
    import onnx

    pytest.importorskip(engine)
    text = f"""<ir_version: 9, opset_import: ["": 18]> flow ({inputs}) => (float[1,2,?,?] coarse, float[1,2,?,?] fine) {{
        {body} two = Constant<value_ints=[0,1]>() fine = Gather<axis=1>(d, two)
        coarse = MaxPool<kernel_shape=[8,8], strides=[8,8]>(fine) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "flow.onnx")
    flow = load_onnx_estimator(tmp_path / "flow.onnx", TokenCut(engine=engine, device="cpu").engine)
    first = np.zeros((160, 224, 3), np.uint8)
    np.testing.assert_allclose(
        flow(first, first + 51, 0), np.broadcast_to(expected, (160, 224, 2)), rtol=1e-4
    )
