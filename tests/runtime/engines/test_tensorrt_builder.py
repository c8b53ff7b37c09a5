"""Real builds by TensorRT-RTX, which needs no GPU for them."""

import re

import pytest

from tokencut_rt import TokenCutError
from tokencut_rt.runtime.engines.tensorrt_builder import (
    MAX_BATCH_SIZE,
    BuildTarget,
    ShapeProfile,
    build_plan,
)
from tokencut_rt.runtime.engines.tensorrt_contexts import FUSED_ATTENTION
from tokencut_rt.runtime.model_loading import load_model
from tokencut_rt.runtime.settings import Settings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "profile"),
    [
        ("default", ShapeProfile(1, 480, 640, fixed=True)),
        ("objects", ShapeProfile(MAX_BATCH_SIZE)),
        ("objects", ShapeProfile(1, 490, 644, fixed=True)),
    ],
    ids=str,
)
def test_each_profile_builds_with_fused_attention(tmp_path, preset, profile):
    trt, model = pytest.importorskip("tensorrt_rtx"), load_model(Settings.from_preset(preset))
    build_plan(
        trt, model, "fp16", profile, BuildTarget(), tmp_path / "plan", workspace_bytes=2 << 30
    )
    assert (tmp_path / "plan").read_bytes().count(b"_gemm_mha_v2") >= 11


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 644, 644), (1, 645, 14), (5, 966, 1932)])
def test_profile_from_shape_covers_shape(shape):
    _, _, maximum = ShapeProfile.from_shape(*shape).get_shape_range()
    assert all(size <= limit for size, limit in zip(shape, maximum, strict=False))


@pytest.mark.slow
def test_turing_is_targeted_so_an_unsupported_graph_fails_at_build_time(tmp_path):
    trt, model = pytest.importorskip("tensorrt_rtx"), load_model(Settings.from_preset("objects"))
    with pytest.raises(TokenCutError, match="could not build the engine for Tesla T4"):
        build_plan(
            trt, model, "fp16", ShapeProfile(), BuildTarget("Tesla T4", 75), tmp_path / "plan"
        )


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "is_fused"), [("fp16", True), ("fp32", False)])
def test_fused_attention_pattern_tells_real_plans_apart(tmp_path, precision, is_fused):
    trt, model = pytest.importorskip("tensorrt_rtx"), load_model(Settings())
    profile = ShapeProfile(1, 224, 224, fixed=True)
    build_plan(trt, model, precision, profile, BuildTarget(), tmp_path / "plan", 2 << 30)
    plan = (tmp_path / "plan").read_bytes()
    assert bool(re.search(FUSED_ATTENTION.pattern.encode(), plan)) == is_fused
