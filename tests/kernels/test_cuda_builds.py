"""Compile the kernels with NVRTC, and run them under AddressSanitizer and ThreadSanitizer."""

import os
import re
import shutil
import subprocess
import sys
from itertools import cycle, product

import pytest

from tests.support.emulated_kernels import list_kernel_names
from tests.support.samples import ROOT
from tokencut_rt.kernels.cuda.program import OPTIONS, get_main_source
from tokencut_rt.kernels.cuda.runs import get_runs_source
from tokencut_rt.kernels.cuda.vit import tilings

TARGETS = "sm_75", "sm_87", "sm_89", "sm_90", "sm_120"
PROGRAMS = {"cut": (get_main_source(), 256), "tokens": (tilings.get_vit_source("tokens.cu"), 128)}
PROGRAMS["runs"] = get_runs_source(), 256
PORTABLE = list(dict.fromkeys(tilings.PORTABLE_TILINGS.values()))
CANDIDATES = tilings.LATENCY_CANDIDATES + tilings.THROUGHPUT_CANDIDATES
# What every GPU needs is compiled for each target, and each candidate tiling for one of them.
BUILDS = [*product([*PROGRAMS, *PORTABLE], TARGETS), *zip(CANDIDATES, cycle(TARGETS[1:]))]
PROGRAMS |= {tiling: (tiling.get_source(), tiling.threads) for tiling in (*PORTABLE, *CANDIDATES)}


@pytest.mark.parametrize(("program", "target"), BUILDS, ids=str)
@pytest.mark.slow
def test_every_kernel_compiles_within_the_limits(program, target):
    """With NVRTC, which is what CuPy uses."""
    code, default_threads = PROGRAMS[program]
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError as error:  # CuPy brings the bindings without the library
        pytest.skip(str(error))
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernels.cu", 0, [], [])
    options = [
        o.encode() for o in (*OPTIONS, f"-arch={target}", "--ptxas-options=-v", "--no-cache")
    ]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    report = log.decode()
    assert int(status) == 0, report
    assert "warning" not in report

    usage = dict(re.findall(r"entry function '(\w+)'(.*?Used [^\n]*)", report, re.DOTALL))
    assert set(usage) == set(list_kernel_names(code))
    for name, text in usage.items():
        threads = 1024 if re.search(rf"\(1024\)\s+{name}\(", code) else default_threads
        assert int(re.search(r"(\d+) registers", text)[1]) * threads <= 65536, name
        assert sum(map(int, re.findall(r"(\d+) bytes smem", text))) <= 48 * 1024, name
        assert int(re.search(r"(\d+) bytes spill stores", text)[1]) <= 32, name


def run_sanitized(sanitizer, *arguments):
    if not (shutil.which("g++") and shutil.which("setarch")):
        pytest.skip("it needs g++ and setarch")
    libraries = [f"lib{sanitizer[0]}san.so", "libstdc++.so"]
    paths = [
        subprocess.check_output(["g++", f"-print-file-name={n}"], text=True).strip()
        for n in libraries
    ]
    environment = {
        "LD_PRELOAD": " ".join(paths),
        "TOKENCUT_SANITIZER": sanitizer,
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
        "OPENBLAS_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    # ThreadSanitizer cannot start under some kernels' address randomisation.
    command = [
        "setarch",
        "-R",
        "env",
        *(f"{k}={v}" for k, v in environment.items()),
        sys.executable,
    ]
    return subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.skipif(
    not os.environ.get("TOKENCUT_STRICT"), reason="slow: set TOKENCUT_STRICT to run it"
)
@pytest.mark.parametrize(
    ("sanitizer", "deselected"),
    [
        ("address", "900 or 1024 or 1200 or large or 1025-complete or 1025-disconnected"),
        ("thread", "900 or 1024 or 1025 or 1200 or large or shape3 or size_hw1"),
    ],
)
def test_kernels_pass_sanitizers(sanitizer, deselected):
    tests = "tests/kernels/test_cuda_kernels.py"
    process = run_sanitized(sanitizer, "-m", "pytest", "-qxs", tests, "-k", f"not ({deselected})")
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-6000:]


@pytest.mark.skipif(
    not os.environ.get("TOKENCUT_STRICT"), reason="slow: set TOKENCUT_STRICT to run it"
)
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_vit_passes_sanitizers(sanitizer, tmp_path):
    """There is no float32 reference here, because OpenVINO cannot load under a sanitizer."""
    script = f"""
import pathlib, numpy as np, pytest
from tests.support import fake_cupy
fake_cupy.install_emulator(pytest.MonkeyPatch())
from tests.runtime.engines.test_cupy import CupyEngine, Gpu, load_photo, create_random_vit
model = create_random_vit(pathlib.Path({str(tmp_path)!r}), patch=14, registers=4).with_features((1,))
engine = CupyEngine(model, "fp16", None, Gpu(0, "Emulated GPU"))
from tokencut_rt.kernels.cuda.vit import tilings
for attention in tilings.AttentionTiling(64, 16, 1, 3), tilings.AttentionTiling(48, 16, 3, 2):
    tilings.PORTABLE_TILINGS["attention"] = attention
    outputs = engine.run(load_photo("coffee", (112, 126))[None])
    assert all(np.isfinite(output).all() for output in outputs.values())
"""
    process = run_sanitized(sanitizer, "-c", script)
    assert process.returncode == 0, process.stderr[-6000:]


@pytest.mark.parametrize(
    ("sanitizer", "statement", "finding"),
    [
        ("address", "out[threadIdx.x + 1] = 1", "heap-buffer-overflow"),
        ("thread", "out[0] = threadIdx.x", "data race"),
    ],
)
def test_sanitizers_report_an_injected_fault(sanitizer, statement, finding):
    script = f"""
import numpy as np
from tests.support import emulated_kernels, fake_cupy
source = 'extern "C" __global__ void faulty(int* out) {{ {statement}; __syncthreads(); }}'
emulated_kernels.load_kernels(source)["faulty"].prepare((1,), (64,), (fake_cupy.cupy.empty(64, np.int32),))()
"""
    assert finding in run_sanitized(sanitizer, "-c", script).stderr
