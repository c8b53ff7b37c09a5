"""LOST, MaskCut, UnionCut, the prior heads and confidence."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.samples import (
    get_data_path,
    load_golden_answers,
    load_photo,
    make_clustered_keys,
    unpack_mask,
)
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.recordings import read_recording
from tokencut_rt.kernels.cpu import CpuKernels
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.cut.confidence import compute_confidence
from tokencut_rt.runtime.cut.eigen import solve_eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.cut.grid import PatchGrid
from tokencut_rt.runtime.cut.maskcut import find_additional_objects
from tokencut_rt.runtime.priors import unioncut
from tokencut_rt.runtime.priors.linear import ForegroundPrior, resolve_prior_head
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.structures.frame import Stopwatch

CONCATENATED_BACKBONE = "dino-s16+dinov2-small"


def render_two_objects():
    scene = np.full((256, 512, 3), (170, 180, 175), np.uint8)
    scene[64:192, 48:176] = load_photo("chelsea", (160, 240))[16:144, 40:168]
    scene[80:192, 336:464] = load_photo("motorcycle", (112, 128))
    return scene


def test_lost_mask_is_inside_prior():
    detections = TokenCut(method="lost")(load_photo("coffee"))
    assert detections.patch_masks.any()
    assert (detections.prior[detections.patch_masks[0]] >= 0.5).all()


def is_sign_dependent(keys, masks):
    """Return whether, in any round, the partition with the largest |y| contains three corners."""
    graph = PatchGraph.from_keys(CpuKernels(), keys, 0.15)
    for mask in masks:
        vector = solve_eigenpair(graph).vector
        partition = (vector > vector.mean()) == (vector[abs(vector).argmax()] > vector.mean())
        if partition[PatchGrid(mask.shape).corner_nodes].sum() >= 3:
            return True
        graph = graph.isolate_nodes(mask.ravel())
    return False


@pytest.mark.slow
def test_maskcut_matches_reference_masks():
    cut, matches = TokenCut("paper", max_objects=3), []
    for image, reference in load_golden_answers("maskcut"):
        square = np.asarray(
            Image.open(image).convert("RGB").resize((480, 480), Image.Resampling.LANCZOS)
        )
        keys, grid_hw = cut.engine.compute_keys(square[None])[0], tuple(reference["grid_hw"])
        expected = [unpack_mask(hex_mask, grid_hw) for hex_mask in reference["masks_hex"]]
        if not is_sign_dependent(keys, expected):  # skipped regardless of the outcome
            masks = cut.pipeline.cut_segmenter.segment_keys(keys, grid_hw, Stopwatch()).masks
            matches.append(np.array_equal(masks, [mask for mask in expected if mask.any()]))
    assert len(matches) >= 20
    assert np.mean(matches) >= 0.98


def test_isolating_nodes_equals_zeroing_keys():
    keys, mask = make_clustered_keys(75), np.random.default_rng(0).random(75) < 0.3
    isolated = PatchGraph.from_keys(CpuKernels(), keys, 0.15).isolate_nodes(mask)
    bits, counts = CpuKernels().pack_affinity(keys * ~mask[:, None], 0.15)
    assert (isolated.bits == bits).all()
    assert (isolated.counts == counts).all()


@pytest.mark.slow
def test_maskcut_with_prior_adapts_count_and_preserves_first_object(cut):
    multi_object_cut = TokenCut(precision="fp32", max_objects=10)
    detections = multi_object_cut(render_two_objects())
    assert sorted(detections.xyxy[:, 0] > 256) == [False, True]
    assert detections.masks.sum(0).max() == 1
    for image in (render_two_objects(), load_photo(), load_photo("rocket", (224, 336))):
        assert multi_object_cut(image).to_dict()["objects"][0] == cut(image).to_dict()["objects"][0]


def test_maskcut_extracts_similar_objects_from_one_partition():
    labels = np.zeros((12, 24), int)
    labels[1:4, 1:4], labels[6:11, 1:6], labels[6:10, 8:11], labels[6:8, 14:17] = 1, 2, 3, 4
    labels[1:3, 20:22] = 5  # has the same key, but is outside the prior
    keys = np.eye(3, dtype=np.float32)[np.minimum(labels, 2).ravel()]
    graph, prior_mask = PatchGraph.from_keys(CpuKernels(), keys, 0.15), (labels > 0) & (labels < 5)
    objects = find_additional_objects(
        graph, PatchGrid(labels.shape), labels == 1, prior_mask, Settings(max_objects=10)
    )
    assert sorted(labels[mask].tolist() for mask, _ in objects) == [[2] * 25, [3] * 12, [4] * 6]


@pytest.mark.slow
def test_unioncut_matches_reference_votes(paper_cut):
    references = load_golden_answers("unioncut")
    assert len(references) >= 3
    for image, reference in references:
        keys = paper_cut.engine.compute_keys(to_frame(image).to_rgb()[None])[0]
        votes = unioncut.count_votes(
            CpuKernels(), keys, tuple(reference["grid_hw"]), thread_count=2
        )
        assert abs(votes.ravel() - reference["votes"]).max() <= 0.01 * len(keys)


@given(st.integers(1, 7), st.integers(2, 7), st.integers(1, 3), st.integers(0, 999))
def test_unioncut_votes_match_pymaxflow(rows, columns, thread_count, seed):
    pytest.importorskip("maxflow")
    from benchmarks.reference_solvers import count_votes_with_maxflow

    keys = make_clustered_keys(rows * columns, seed, channels=6)
    votes = unioncut.count_votes(CpuKernels(), keys, (rows, columns), thread_count)
    assert (votes == count_votes_with_maxflow(keys, (rows, columns))).all()


@pytest.mark.parametrize("seed", range(8))
def test_mean_shift_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    values = np.concatenate(
        [rng.normal(m, 9, rng.integers(20, 200)) for m in rng.uniform(0, 255, 4)]
    )
    expected = (
        pytest.importorskip("sklearn.cluster").MeanShift(bin_seeding=True).fit(values[:, None])
    )
    np.testing.assert_allclose(
        unioncut.find_mean_shift_centres(values),
        np.sort(expected.cluster_centers_[:, 0]),
        atol=1e-3,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"prior": "unioncut"},
        {"method": "found"},
        {"preset": "fast"},
        {"backbone": CONCATENATED_BACKBONE},
    ],
    ids=str,
)
def test_other_methods_match_default_and_reject_blank_image(cut, settings):
    other_cut, image = TokenCut(**settings), load_photo("coffee", (300, 450))
    assert compute_mask_iou(other_cut(image).mask, cut(image).mask) > 0.5
    assert len(other_cut(np.zeros((240, 320), np.uint8))) == 0


def render_empty_scene(kind, size_hw):
    y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in size_hw), indexing="ij")
    noise = np.random.default_rng(0).standard_normal((*size_hw, 3))
    illumination, colour, noise_sigma = {
        "covered lens": (1 - 0.4 * (x**2 + y**2), (28, 6, 4), 2),
        "dark and noisy": (1 + 0 * x, (14, 14, 16), 9),
        "very noisy": (1 + 0 * x, (40, 40, 40), 25),
        "wall": (1 + 0.06 * x + 0.03 * y, (205, 200, 190), 2),
        "vignetted wall": (1 - 0.15 * (x**2 + y**2), (190, 190, 185), 3),
        "smooth wall": (1 + 0.15 * x, (150, 170, 190), 0),
    }[kind]
    return (illumination[:, :, None] * colour + noise_sigma * noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    "size_hw", [(150, 200), pytest.param((480, 640), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize(
    "kind",
    ["covered lens", "dark and noisy", "very noisy", "wall", "vignetted wall", "smooth wall"],
)
def test_empty_scene_has_no_detections(cut, kind, size_hw):
    assert len(cut(render_empty_scene(kind, size_hw))) == 0


def count_objects_per_mode(cut, image):
    return len(cut(image)), len(cut.follower()(image)), len(next(cut.video([image])))


@pytest.mark.parametrize("name", ["brick", "grass", "gravel"])
def test_texture_has_no_detections_in_any_mode(small_cut, name):
    assert count_objects_per_mode(small_cut, load_photo(name)) == (0, 0, 0)


@pytest.mark.slow
def test_road_has_detection_only_when_car_is_present(cut):
    pytest.importorskip("av")
    frames = read_recording(get_data_path("data", "video", "car-detection.mp4"))
    empty, car = (frame.rgb for frame in islice(frames, 20, 81, 60))
    assert count_objects_per_mode(cut, empty) == (0, 0, 0)
    assert count_objects_per_mode(cut, car) == (1, 1, 1)


def test_confidence_from_logits_matches_segment_keys(small_cut):
    segmenter, keys = (
        small_cut.pipeline.cut_segmenter,
        small_cut.engine.compute_keys(load_photo("coffee")[None])[0],
    )
    detections = segmenter.segment_keys(keys, (15, 15), Stopwatch())
    eigenvalue = solve_eigenpair(PatchGraph.from_keys(segmenter.kernels, keys, segmenter.tau)).value
    units = segmenter.prior_head.units
    logits = (units[:, :-1] @ keys.T + units[:, -1:]).reshape(3, 15, 15)
    mask, prior = detections.masks[0], ForegroundPrior.from_logits(logits)
    assert compute_confidence(eigenvalue, mask, prior) == pytest.approx(detections.confidence[0])
    logits[2] -= 20
    assert compute_confidence(eigenvalue, mask, ForegroundPrior.from_logits(logits)) == 0


@pytest.mark.slow
def test_class_attention_matches_timm(paper_cut):
    pytest.importorskip("timm")
    from benchmarks.baselines import ReferenceTokenCut
    from tokencut_rt.runtime.engines.selection import open_engine

    reference, captured = ReferenceTokenCut(), []
    reference.vit.blocks[-1].attn.attn_drop.register_forward_hook(
        lambda _, __, weights: captured.append(weights)
    )
    reference.compute_keys(load_photo())
    actual = open_engine(paper_cut.model.with_class_attention(), paper_cut.settings).compute_keys(
        load_photo()[None]
    )
    np.testing.assert_allclose(actual[0, :, 384:], captured[0][0, :, 0, 1:].T, atol=1e-4)


@pytest.mark.slow
def test_backbone_without_prior_warns_or_raises(caplog):
    detections = TokenCut(backbone="dinov2-small-reg")(load_photo("coffee"))
    assert (len(detections), detections.prior) == (1, None)
    assert "no prior is shipped" in caplog.text
    for keywords in ({"prior": "unionseg"}, {"method": "found"}):
        with pytest.raises(TokenCutError, match="tokencut fit"):
            TokenCut(backbone="dinov2-small-reg", **keywords)


def test_renamed_weights_resolve_to_shipped_prior(cut):
    renamed = Model("my-weights.safetensors", cut.model.weights_path, cut.model.cache)
    assert np.array_equal(
        resolve_prior_head("unionseg", renamed).units, cut.pipeline.cut_segmenter.prior_head.units
    )


@pytest.mark.slow
def test_concatenated_backbone_keys_match_across_engines(paper_cut):
    pytest.importorskip("timm")
    frames = load_photo("coffee", (100, 120))[None]
    first, second = (
        TokenCut(
            engine=engine, precision="fp32", device="cpu", backbone=CONCATENATED_BACKBONE
        ).engine.compute_keys(frames)
        for engine in ("openvino", "torch")
    )
    np.testing.assert_allclose(first, second, atol=1e-4)
    single_backbone_keys = paper_cut.engine.compute_keys(frames)
    np.testing.assert_allclose(
        first[..., :384],
        single_backbone_keys / np.linalg.norm(single_backbone_keys, axis=2, keepdims=True),
        atol=1e-4,
    )
