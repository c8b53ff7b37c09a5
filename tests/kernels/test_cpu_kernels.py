import numpy as np
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import make_clustered_keys, unpack_bit_matrix
from tokencut_rt.kernels.cpu import CpuKernels
from tokencut_rt.kernels.cpu.components import (
    extract_seed_component,
    fill_holes,
    label_components,
    remove_small_components,
)
from tokencut_rt.kernels.cpu.resize import resize_by_area

seeds, sides = st.integers(0, 999), st.integers(1, 40)


@given(
    st.integers(1, 200) | st.sampled_from([900, 2100]),
    st.integers(3, 70),
    st.floats(-0.5, 0.9),
    seeds,
)
def test_bits_counts_and_product_match_dense_algebra(node_count, channels, tau, seed):
    kernels, keys = CpuKernels(threads=3), make_clustered_keys(node_count, seed, channels=channels)
    unit = keys / np.linalg.norm(keys.astype(float), axis=1, keepdims=True)
    bits, counts = kernels.pack_affinity(keys, tau)
    dense, cosines = unpack_bit_matrix(bits), unit @ unit.T
    assert ((dense == (cosines > tau)) | (abs(cosines - tau) < 1e-6)).all()
    assert (dense == dense.T).all()
    assert (counts == dense.sum(1)).all()
    np.testing.assert_allclose(
        kernels.multiply_bits(bits, keys[:, 0]), dense @ keys[:, 0], rtol=1e-4, atol=1e-4
    )


@given(st.integers(2, 800), st.floats(-0.9, 0.99), seeds)
def test_cosines_near_tau_are_thresholded_exactly(channels, tau, seed):
    rng = np.random.default_rng(seed)
    first, second = np.linalg.qr(rng.standard_normal((channels, 2)))[0].T
    cosines = tau + rng.choice([-1, 1], 70) * 10 ** rng.uniform(-5.7, -3, 70)
    keys = np.vstack([first, np.outer(cosines, first) + np.outer((1 - cosines**2) ** 0.5, second)])
    bits, _ = CpuKernels().pack_affinity(keys.astype(np.float32), tau)
    assert (unpack_bit_matrix(bits)[0, 1:] == (cosines > tau)).all()


@given(st.sampled_from([0, np.nan, np.inf]), st.sampled_from([-0.5, 0.2]))
def test_zero_or_nonfinite_key_has_no_edges(value, tau):
    keys = make_clustered_keys(40)
    keys[33] = value
    assert np.flatnonzero(CpuKernels().pack_affinity(keys, tau)[1] == 0).tolist() == [33]


@given(st.integers(1, 100), st.integers(3, 70), seeds)
def test_distances_match_normalised_keys(node_count, channels, seed):
    keys = make_clustered_keys(node_count, seed, channels=channels)
    unit = keys / np.linalg.norm(keys.astype(float), axis=1, keepdims=True)
    expected = np.linalg.norm(unit[:, None] - unit, axis=2)
    np.testing.assert_allclose(CpuKernels(threads=2).compute_distances(keys), expected, atol=1e-4)


@given(sides, sides, seeds)
def test_seed_component_matches_scipy(rows, columns, seed):
    mask, index = np.random.default_rng(seed).random((rows, columns)) < 0.6, seed % (rows * columns)
    actual = extract_seed_component(mask, index)
    mask.flat[index] = True
    labels, _ = scipy.ndimage.label(mask)
    assert (actual == (labels == labels.flat[index])).all()


@given(sides, sides, st.floats(0, 1), seeds)
def test_connected_components_match_scipy(rows, columns, density, seed):
    mask = np.random.default_rng(seed).random((rows, columns)) < density
    expected, count = scipy.ndimage.label(mask)
    labels, sizes = label_components(mask)
    expected_sizes = np.bincount(expected.ravel())[expected] * mask
    assert (labels == expected).all()
    assert np.count_nonzero(sizes) == count
    assert (sizes[labels] == expected_sizes).all()
    large = mask & (expected_sizes >= 0.5 * expected_sizes.max())
    assert (remove_small_components(mask, 0.5) == large).all()
    assert (fill_holes(mask) == scipy.ndimage.binary_fill_holes(mask)).all()


@given(sides, sides, sides, sides, seeds)
def test_resize_equals_exact_area_mean(height, width, out_height, out_width, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    upsampled = pixels[:, :, [2, 1, 0]].repeat(out_height, 0).repeat(out_width, 1)
    expected = upsampled.reshape(out_height, height, out_width, width, 3).mean((1, 3))
    assert (
        abs(resize_by_area(pixels, (2, 1, 0), (out_height, out_width)) - expected).max()
        <= 0.5 + 1e-9
    )
