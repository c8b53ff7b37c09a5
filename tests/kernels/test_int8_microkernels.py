"""Each int8 microkernel against floating point, and its cross-compiled assembly.

A process has one microkernel, so the `compute_` functions run in a worker and import the kernels.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numba
import numpy as np
import pytest
from scipy.special import erf, softmax

from tests.support.microkernel_emulation import (
    TARGETS,
    cross_compile,
    find_inner_loops,
    install_microkernel,
)
from tests.support.samples import BACKBONE, load_photo
from tokencut_rt.kernels.cpu.vit import microkernels
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines.numba import NumbaEngine
from tokencut_rt.runtime.engines.validation import compare_outputs

TOKEN_COUNT = 32


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kernel, id=kernel.name, marks=pytest.mark.slow)
        for kernel in microkernels.MICROKERNELS
    ],
)
def microkernel(request):
    return request.param


@pytest.fixture(scope="module")
def run_in_worker(microkernel):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, install_microkernel, (microkernel.name,)) as worker:
        yield lambda function, *args: worker.submit(function, *args).result()


@cache
def compile_wrappers():
    """Return kernels that call the subroutines, which Python cannot call."""
    from tokencut_rt.kernels.cpu.vit import attention, layers, products

    @numba.njit
    def run_attention(qkv, token_count, keys, values, floats, quantised, weights):
        head_dim = qkv.shape[1] // 3
        attention.pack_keys(qkv, head_dim, token_count, keys, floats, quantised.quads)
        attention.pack_values(qkv, 2 * head_dim, values, quantised.quads)
        for panel in range(len(qkv)):
            attention.compute_attention(
                qkv[panel, :head_dim], keys, values, floats, quantised, weights
            )

    return {
        "attention": run_attention,
        "linear": numba.njit(lambda m, x, y, scratch: products.apply_linear(m, x, y, scratch)),
        "gelu": numba.njit(lambda panels, channel_count: layers.apply_gelu(panels, channel_count)),
    }


def to_panels(tokens):
    """Convert (tokens, channels) to (panels, channels, lanes), padded with zeros."""
    lane_count = microkernels.select_microkernel().lane_count
    padded = np.pad(tokens, ((0, -len(tokens) % lane_count), (0, 0)))
    return (
        padded.reshape(-1, lane_count, tokens.shape[1]).swapaxes(1, 2).astype(np.float32, order="C")
    )


def from_panels(panels):
    return panels.swapaxes(1, 2).reshape(-1, panels.shape[1])


def compute_linear(weight, bias, tokens):
    from tokencut_rt.kernels.cpu.vit.products import allocate_quantised_panels, quantise_matrix

    panels = to_panels(np.pad(tokens, ((0, 0), (0, -tokens.shape[1] % 8))))
    out = to_panels(np.zeros((len(tokens), len(weight))))
    scratch = allocate_quantised_panels(*panels.shape[:2])
    compile_wrappers()["linear"](quantise_matrix(weight, bias), panels, out, scratch)
    return from_panels(out)


def compute_attention(queries, keys, values):
    from tokencut_rt.kernels.cpu.vit.products import allocate_matrices, allocate_quantised_panels

    qkv, head_dim = to_panels(np.hstack([queries, keys, values])), queries.shape[1]
    padded_count = len(qkv) * qkv.shape[2]
    stacks = (
        allocate_matrices(1, padded_count, head_dim),
        allocate_matrices(1, head_dim, padded_count),
        allocate_quantised_panels(1, 256),
        allocate_quantised_panels(1, padded_count),
    )
    key_matrix, value_matrix, *scratch = (
        stack._make(array[0] for array in stack) for stack in stacks
    )
    floats = np.zeros((256, qkv.shape[2]), np.float32)
    compile_wrappers()["attention"](qkv, len(keys), key_matrix, value_matrix, floats, *scratch)
    return from_panels(qkv[:, :head_dim])[: len(queries)]


def compute_gelu(tokens):
    panels = to_panels(tokens)
    compile_wrappers()["gelu"](panels, panels.shape[1])
    return from_panels(panels)


def compute_outputs(frames):
    return NumbaEngine(open_model(BACKBONE), "int8", 1).run(frames)


def compute_assembly(triple, cpu):
    from tokencut_rt.kernels.cpu.vit.network import run_tasks

    compute_outputs(np.zeros((1, 1, 1, 3), np.uint8))
    return cross_compile(run_tasks.inspect_llvm(run_tasks.signatures[0]), triple, cpu)


def test_keys_match_float32(run_in_worker, cut):
    frames = load_photo("coffee", (100, 170))[None]  # ends in a partial panel
    outputs = run_in_worker(compute_outputs, frames)
    assert compare_outputs("numba", "int8", outputs, cut.engine.run(frames)) < 0.06


def test_product_error_is_within_quantisation_bound(run_in_worker):
    random = np.random.default_rng(0)
    for _ in range(25):
        row_count, quad_count = 8 * random.integers(1, 20), random.integers(1, 81)
        weight, bias = (
            random.normal(size=(row_count, 4 * quad_count)),
            random.normal(size=row_count),
        )
        tokens = random.normal(random.choice([-9, 0, 9]), size=(TOKEN_COUNT, 4 * quad_count))
        tokens *= np.logspace(-3, 3, TOKEN_COUNT)[:, None]  # a different range for each token
        tokens[7] = 0
        error = run_in_worker(compute_linear, weight, bias, tokens) - (tokens @ weight.T + bias)
        bound = np.abs(weight).max() * np.abs(tokens).max(1) * np.sqrt(quad_count) / 40
        assert (np.abs(error) <= bound[:, None] + 1e-6).all()


def test_product_does_not_saturate_at_extreme_bytes(run_in_worker):
    """Every sign pattern of eight weights meets inputs that quantise to 255."""
    signs = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 2.0 - 1
    weight, tokens = np.tile(signs, 2), np.ones((TOKEN_COUNT, 16))
    tokens[:, 0] = -0.001
    actual = run_in_worker(compute_linear, weight, np.zeros(256), tokens)
    np.testing.assert_allclose(actual, tokens @ weight.T, rtol=0.02, atol=0.1)


@pytest.mark.parametrize("case", ["random", "extreme keys", "extreme values"])
def test_attention_matches_softmax_without_saturation(run_in_worker, case):
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 150, 16))
    steps = np.where(np.arange(150) < 80, 1.0, -1.0)[:, None].repeat(16, 1)
    if case == "extreme keys":
        queries, keys = np.full_like(queries, 0.25), steps
    elif case == "extreme values":  # all attention weights are then at their maximum
        queries, values = np.zeros_like(queries), steps
    actual = run_in_worker(compute_attention, queries, keys, values)
    np.testing.assert_allclose(actual, softmax(queries @ keys.T / 4, axis=1) @ values, atol=0.05)


def test_gelu_matches_erf_definition_at_any_magnitude(run_in_worker):
    values = np.concatenate([np.linspace(-8, 8, 1020), [-1e6, -300, 300, 1e6]]).reshape(
        TOKEN_COUNT, -1
    )
    expected = values * (1 + erf(values / 2**0.5)) / 2
    np.testing.assert_allclose(run_in_worker(compute_gelu, values), expected, 1e-5, 1e-3)


def test_inner_loops_use_the_instruction_and_do_not_spill(run_in_worker, microkernel):
    triple, cpu, instruction = TARGETS[microkernel.name]
    loops = find_inner_loops(run_in_worker(compute_assembly, triple, cpu))

    product_loops = [loop for loop in loops if re.search("prefetch|prfm", loop)]
    assert len(product_loops) >= 1
    for loop in product_loops:
        count = len(re.findall(instruction, loop))
        assert count >= 2 * microkernel.tile_rows * microkernel.quads_per_step, loop
        assert not re.search(r"%rsp|\[sp", loop), loop

    # Softmax, GELU and quantisation convert floats to integers. They may read constants from the stack.
    float_loops = [loop for loop in loops if re.search("cvttps2dq|fcvtzs", loop)]
    assert len(float_loops) >= 3
    for loop in float_loops if microkernel is not microkernels.PORTABLE else ():
        assert not re.search(r"(?m)mm\d+, -?\d*\(%rsp\)$|\tst\w+\tq.*\[sp", loop), loop


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("+avx2,+fma,+avxvnni,+avx512bw,+avx512vnni", "avx512-vnni"),
        ("+avx2,+fma,+avxvnni,-avx512bw,-avx512vnni", "avx-vnni"),
        ("+avx2,+fma,-avxvnni,+avx512bw,-avx512vnni", "avx512"),
        ("+avx2,+fma,-avxvnni,-avx512bw", "avx2"),
        ("+neon,+dotprod", "neon-dotprod"),
        ("+neon", "portable"),
        ("", "portable"),
    ],
)
def test_selection_follows_numba_cpu_features(features, expected, monkeypatch):
    monkeypatch.setattr(numba.config, "CPU_FEATURES", features)
    assert microkernels.select_microkernel.__wrapped__().name == expected
