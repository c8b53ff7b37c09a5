"""The build cache, and TensorRT builds of the cached graphs."""

import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.models import model
from tokencut_rt.models.cache import Cache
from tokencut_rt.models.model import open_model
from tokencut_rt.models.onnx import engine_graph, head_graph
from tokencut_rt.runtime.engines.tensorrt_builder import BuildTarget, ShapeProfile, build_plan


def make_writer(text):
    return lambda path: path.write_text(text)


def test_exported_directory_builds_in_temporary_directory_if_cache_is_read_only(tmp_path):
    (tmp_path / "file").touch()
    read_only = tmp_path / "file/cache"  # even root cannot create it
    with pytest.raises(TokenCutError, match="TOKENCUT_CACHE"):
        Cache(read_only).fetch_entry("a.txt", 1, make_writer("one"))
    cache = Cache(read_only, export_directory=tmp_path)
    assert cache.fetch_entry("a.txt", 1, make_writer("one")).read_text() == "one"
    assert cache.fetch_entry("a.txt", 1, make_writer("again")).read_text() == "one"
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_cache_builds_entry_once_per_key(tmp_path):
    cache = Cache(tmp_path)
    assert cache.fetch_entry("a.txt", 1, make_writer("one")).read_text() == "one"
    assert cache.fetch_entry("a.txt", 1, make_writer("again")).read_text() == "one"
    assert cache.fetch_entry("a.txt", 2, make_writer("two")).read_text() == "two"


@pytest.mark.parametrize("corrupt_text", ["", "onf"])
def test_cache_rebuilds_corrupt_entry(tmp_path, corrupt_text):
    Cache(tmp_path).fetch_entry("a.txt", 1, make_writer("one")).write_text(corrupt_text)
    assert Cache(tmp_path).fetch_entry("a.txt", 1, make_writer("new")).read_text() == "new"
    assert len(list(tmp_path.glob("a-*"))) == 1


def test_cache_reports_full_disk_and_removes_partial_file(tmp_path):
    def write_until_disk_full(path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(TokenCutError, match=r"No space left.*TOKENCUT_CACHE"):
        Cache(tmp_path).fetch_entry("a.txt", 1, write_until_disk_full)
    assert not list(tmp_path.glob("*.txt"))


def fetch_slow_entry(directory):
    def write_pid(path):
        time.sleep(0.5)
        path.write_text(str(os.getpid()))

    return Cache(directory).fetch_entry("a.txt", 1, write_pid).read_text()


def test_concurrent_processes_build_entry_once(tmp_path):
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        assert len(set(pool.map(fetch_slow_entry, [tmp_path] * 3))) == 1


@pytest.mark.parametrize(
    "profile", [ShapeProfile(), ShapeProfile.from_shape(4, 1080, 1920)], ids=str
)
def test_tensorrt_rtx_builds_fp16_graph_with_fused_attention(tmp_path, profile):
    trt = pytest.importorskip("tensorrt_rtx")
    build_plan(trt, open_model("dino-s16"), "fp16", profile, BuildTarget(), tmp_path / "plan")
    assert (tmp_path / "plan").read_bytes().count(b"_gemm_mha_v2") >= 11


def test_tensorrt_rtx_builds_int8_graph(tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    build_plan(
        trt, open_model("dino-s16"), "int8", ShapeProfile(), BuildTarget(), tmp_path / "plan"
    )
    plan = (tmp_path / "plan").read_bytes()
    assert plan.count(b"_gemm_mha_v2") >= 11
    assert len(plan) < 35e6  # float16 weights alone are 40 MB


def test_int8_without_calibration_suggests_calibrate_option():
    with pytest.raises(TokenCutError, match="--calibrate"):
        TokenCut(engine="openvino", precision="int8", backbone="dinov2-small")


def test_graph_cache_key_covers_every_imported_module():
    directory = Path(model.__file__).parent
    imported = {Path(engine_graph.__file__), Path(head_graph.__file__)}
    for source in (directory / "onnx").glob("*.py"):
        names = re.findall(r"^from tokencut_rt\.models\.([\w.]+) import", source.read_text(), re.M)
        imported |= {directory / f"{name.replace('.', '/')}.py" for name in names}
    assert len(imported) > 5
    assert imported <= set(model.list_graph_sources())
