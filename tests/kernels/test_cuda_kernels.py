"""Each kernel through the product's launch code, on the real GPU or the emulated one."""

import numpy as np
import pytest

from tests.support.logits import CELLS_HW, make_blob_logits
from tests.support.samples import load_photo, make_clustered_keys, unpack_bit_matrix
from tokencut_rt.kernels.cpu import CpuKernels
from tokencut_rt.kernels.cpu.resize import resize_by_area
from tokencut_rt.kernels.cuda import CudaKernels, describe_source, fused, lanczos
from tokencut_rt.kernels.cuda.program import BAD_KEYS, SOLVED, UNSOLVED
from tokencut_rt.runtime.cut.eigen import get_start_vector, solve_eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.cut.segmenter import CutSegmenter
from tokencut_rt.runtime.engines.device import Gpu
from tokencut_rt.runtime.priors.linear import PriorHead
from tokencut_rt.runtime.refine.bilateral_solver import BilateralSolver
from tokencut_rt.runtime.refine.crf import DenseCrf
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.frame import BGR, GREY, RGB, Stopwatch
from tokencut_rt.runtime.structures.logit_crops import MIN_WINDOW_LOGIT, LogitCrops
from tokencut_rt.runtime.structures.packed_masks import PackedMasks

GRIDS = {
    1: (1, 1),
    2: (2, 1),
    31: (1, 31),
    33: (3, 11),
    900: (30, 30),
    1024: (32, 32),
    1025: (25, 41),
    1200: (30, 40),
}
GRAPHS = {
    "clustered": {},
    "complete": {"clusters": 1, "noise": 0.1},
    "disconnected": {"clusters": 2, "noise": 0.1},
}
TAU = 0.2


@pytest.fixture
def kernels(cupy):
    return CudaKernels()


def run_fused_cut(kernels, keys, grid_hw, tau=TAU, head=None):
    xp = kernels.xp
    cut = fused.FusedCut(
        kernels, len(keys), grid_hw, len(head.units) if head else 0, kernels.allocate
    )
    if head:
        cut.apply_head(xp.asarray(keys), xp.asarray(head.units))
    cut.build_graph(xp.asarray(keys), tau)
    cut.solve_eigenvector(xp.asarray(np.tile(get_start_vector(keys.shape[1]), (len(keys), 1))))
    cut.partition_graph()
    records, vectors, logits, masks = cut.split_output(cut.output.get())
    if head:
        expected = head.units[:, :-1] @ keys.swapaxes(1, 2) + head.units[:, -1:]
        np.testing.assert_allclose(logits.reshape(expected.shape), expected, atol=1e-5)
    return records.view(lanczos.RECORD), vectors, masks


def assert_matches_numpy(kernels, keys, grid_hw, head=None):
    oracle = CutSegmenter(CpuKernels(), Settings(), TAU, head)
    for image, record, vector, mask in zip(
        keys, *run_fused_cut(kernels, keys, grid_hw, head=head), strict=True
    ):
        expected = oracle.segment_keys(image, grid_hw, Stopwatch())
        assert record["status"] == SOLVED
        eigenvalue = solve_eigenpair(PatchGraph.from_keys(CpuKernels(), image, TAU)).value
        assert record["eigenvalue"] == pytest.approx(eigenvalue, abs=2e-5)
        np.testing.assert_allclose(vector, expected.attention, atol=2e-4 * abs(vector).max())
        np.testing.assert_array_equal(mask, expected.masks[0])
        np.testing.assert_array_equal(record["box"], expected.boxes[0])


@pytest.mark.parametrize(
    ("nodes", "kind"),
    [
        (n, kind)
        for n in GRIDS
        for kind in GRAPHS
        if n != 2 and (n < 100 or n == 1025 or kind == "clustered")
    ],
)
def test_fused_cut_matches_numpy(kernels, nodes, kind):
    assert_matches_numpy(
        kernels, make_clustered_keys(nodes, nodes, **GRAPHS[kind])[None], GRIDS[nodes]
    )


@pytest.mark.parametrize("single_launch_nodes", [2048, 0])
def test_images_of_a_batch_are_independent(kernels, monkeypatch, single_launch_nodes):
    monkeypatch.setattr(lanczos, "SINGLE_LAUNCH_NODES", single_launch_nodes)
    keys = np.stack(
        [make_clustered_keys(70, seed, **kind) for seed, kind in enumerate(GRAPHS.values())]
    )
    assert_matches_numpy(kernels, keys, (7, 10))


def test_large_graph_uses_many_blocks_and_tables(kernels):
    assert_matches_numpy(kernels, make_clustered_keys(2115)[None], (45, 47))


@pytest.mark.parametrize("shared_vectors", [0, 2, 7])
def test_basis_spills_from_shared_to_global_memory(kernels, monkeypatch, shared_vectors):
    monkeypatch.setattr(lanczos, "_SHARED_VECTORS", shared_vectors)
    assert_matches_numpy(kernels, make_clustered_keys(70)[None], (7, 10))


@pytest.mark.parametrize("single_launch_nodes", [2048, 0])
def test_solve_uses_the_kernel_after_nodes_are_removed(
    kernels, cupy, monkeypatch, single_launch_nodes
):
    monkeypatch.setattr(lanczos, "SINGLE_LAUNCH_NODES", single_launch_nodes)
    keys, removed = make_clustered_keys(90, clusters=4), np.arange(90) < 20
    graph = PatchGraph.from_keys(kernels, cupy.asarray(keys), TAU).isolate_nodes(removed)
    expected_graph = PatchGraph.from_keys(CpuKernels(), keys, TAU).isolate_nodes(removed)
    np.testing.assert_array_equal(graph.bits.get(), expected_graph.bits)
    np.testing.assert_array_equal(graph.counts.get(), expected_graph.counts)
    monkeypatch.setattr(kernels, "multiply_bits", None)  # which array code would need
    pair, expected = solve_eigenpair(graph), solve_eigenpair(expected_graph)
    assert pair.value == pytest.approx(expected.value, abs=2e-5)
    vector = pair.vector
    vector *= np.sign(vector @ expected.vector)
    np.testing.assert_allclose(vector, expected.vector, atol=2e-4 * abs(vector).max())


def test_two_disconnected_patches_are_separated(kernels):
    records, _, masks = run_fused_cut(kernels, np.eye(2, 48, dtype=np.float32)[None], GRIDS[2])
    assert (records["status"][0], masks.sum()) == (SOLVED, 1)


def test_unconverged_solve_and_bad_keys_are_flagged(kernels):
    angles = np.linspace(0, 3, 300)
    chain = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)  # a tiny gap
    broken = chain.copy()
    broken[17] = np.nan
    records, _, _ = run_fused_cut(kernels, np.stack([chain, broken]), (15, 20), tau=0.9999)
    assert records["status"].tolist() == [UNSOLVED, BAD_KEYS]


@pytest.mark.parametrize(("nodes", "channels"), [(1, 384), (31, 5), (33, 33), (65, 70), (1025, 48)])
def test_affinity_bits_degrees_and_product_match_numpy(kernels, cupy, nodes, channels):
    keys = make_clustered_keys(nodes, 3, channels=channels) * np.float32(7)
    unit = keys / np.linalg.norm(keys.astype(float), axis=1, keepdims=True)
    bits, counts = kernels.pack_affinity(cupy.asarray(keys), TAU)
    dense, cosines = unpack_bit_matrix(bits.get()), unit @ unit.T
    assert ((dense == (cosines > TAU)) | (abs(cosines - TAU) < 1e-6)).all()
    np.testing.assert_array_equal(dense, dense.T)
    np.testing.assert_array_equal(counts.get(), dense.sum(1))
    product = kernels.multiply_bits(bits, cupy.asarray(keys[:, 0])).get()
    np.testing.assert_allclose(product, dense @ keys[:, 0].astype(float), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "channels", "size_hw"),
    [
        ((37, 53, 3), RGB, (16, 32)),
        ((5, 3, 4), BGR, (32, 16)),
        ((20, 20, 1), GREY, (20, 20)),
        ((1, 1, 3), RGB, (16, 16)),
    ],
)
def test_resize_matches_cpu_exactly(kernels, cupy, shape, channels, size_hw):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    uploaded = cupy.asarray(pixels)
    views = [uploaded, uploaded[::-1, ::2]]
    sources = [describe_source(view.data.ptr, view, channels, size_hw) for view in views]
    frames = cupy.empty((2, size_hw[0] + 3, size_hw[1] + 1, 3), np.float32)
    kernels.resize_and_pad(cupy.asarray(sources), (1.5, 2.5, 3.5), frames)
    expected = np.full(frames.shape, (1.5, 2.5, 3.5), np.float32)
    expected[:, :-3, :-1] = [
        resize_by_area(v, channels, size_hw) for v in (pixels, pixels[::-1, ::2])
    ]
    np.testing.assert_array_equal(frames.get(), expected)
    np.testing.assert_array_equal(
        kernels.resize_image(pixels, channels, size_hw).get(), expected[0, :-3, :-1]
    )


@pytest.mark.parametrize("foreground_cluster", [0, 1])
def test_prior_selects_the_foreground_partition(kernels, foreground_cluster):
    parameters = (
        np.eye(49, dtype=np.float32)[foreground_cluster] - np.eye(49, dtype=np.float32)[48] / 2
    )
    keys = np.stack([make_clustered_keys(70, seed, clusters=2) for seed in range(2)])
    presence = np.random.default_rng(0).standard_normal((2, 49), np.float32)
    assert_matches_numpy(kernels, keys, (7, 10), PriorHead(parameters, "", [], "", 0, presence))


@pytest.mark.parametrize("refiner", [DenseCrf, BilateralSolver])
@pytest.mark.parametrize("size_hw", [(1, 1), (19, 35)])
def test_refiners_match_numpy(kernels, cupy, refiner, size_hw):
    rgb = load_photo("coffee", size_hw) // np.uint8(4)
    coarse = rgb[:, :, 0] > 35
    actual, expected = refiner(kernels, cupy.asarray(rgb)), refiner(CpuKernels(), rgb)
    for mask in (coarse, ~coarse):
        soft = actual.compute_soft_mask(cupy.asarray(mask)).get()
        np.testing.assert_allclose(soft, expected.compute_soft_mask(mask), atol=0.02)


def test_crf_hash_table_fits_a_noise_image(kernels, cupy):
    """No two pixels share a cell; and the black one in the corner has the code 0."""
    rgb = np.random.default_rng(0).integers(0, 256, (18, 22, 3), np.uint8)
    rgb[0, 0] = 0
    coarse = np.indices((18, 22))[1] > 9
    soft = DenseCrf(kernels, cupy.asarray(rgb)).compute_soft_mask(cupy.asarray(coarse)).get()
    np.testing.assert_allclose(
        soft, DenseCrf(CpuKernels(), rgb).compute_soft_mask(coarse), atol=0.02
    )


def test_confident_logits_are_cropped_into_pinned_memory_as_on_cpu(cupy):
    gpu, count = Gpu(0, "GPU"), 6
    logits = np.array([make_blob_logits(seed, count) for seed in range(2)])
    logits[0, 1], logits[0, 2], logits[1, 0] = -9, 1, np.nan
    scores = np.array([[0.9, 0.8, 0.7, 0.4, 0.3, 0], [0.9, 0.1, 0.5, 0.5, 0.5, 0.5]], np.float32)
    values = gpu.allocate_pinned(logits.nbytes).view(np.float32).reshape(2, -1)
    layout = gpu.allocate_pinned(2 * count * 5 * 4).view(np.int32).reshape(2, count, 5)
    arrays = [cupy.asarray(a) for a in (scores, logits, np.array([0.4], np.float32))]
    gpu.kernels.crop_logits(*arrays, MIN_WINDOW_LOGIT, values, layout)
    cupy.cuda.get_current_stream().synchronize()
    logits[scores < np.float32(0.4)] = -9
    for image in range(2):
        actual = LogitCrops(values[image], layout[image], CELLS_HW).select_objects(np.arange(count))
        expected = LogitCrops.from_dense(logits[image])
        np.testing.assert_array_equal(actual.layout, expected.layout)
        np.testing.assert_array_equal(actual.values, expected.values)


@pytest.mark.parametrize("fractions", [(), (0,), (0.3, 0, 0.99, 1)])
def test_runs_are_painted_as_on_cpu(cupy, fractions):
    masks = np.random.default_rng(0).random((len(fractions), 3, 75)) < np.reshape(
        fractions, (-1, 1, 1)
    )
    packed, values = PackedMasks.from_masks(masks, None, (3, 75)), [7, 2, 900, 4][: len(masks)]
    np.testing.assert_array_equal(packed.to_dense(cupy).get(), masks)
    for dtype in (np.int32, bool):
        actual = packed.paint_values(values, dtype, cupy).get()
        np.testing.assert_array_equal(actual, packed.paint_values(values, dtype), strict=True)
