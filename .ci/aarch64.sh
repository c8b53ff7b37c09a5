#!/usr/bin/env bash
# Emulates a Jetson's CPU with qemu, and checks that a cold start there finds the same box as x86-64.
source "$(dirname "$0")/common.sh"

# Each JetPack's dependencies must exist as wheels.
resolve_dependencies() {
    uv pip compile --quiet pyproject.toml --only-binary :all: --python-platform aarch64-manylinux_2_35 \
        --extra video --extra bags --extra heic --extra test "$@" >/dev/null
}
resolve_dependencies --python-version 3.10 --extra cuda12 --constraint constraints/jetpack6.txt
resolve_dependencies --python-version 3.12 --extra cuda13 --constraint constraints/jetpack7.txt

create_conda_env aarch64 --platform linux-aarch64 python=3.10 sysroot_linux-aarch64=2.34 libstdcxx
arm_prefix=$TOOLS/aarch64
uv pip install --quiet --python "$VENV" --target "$arm_prefix/wheels" --only-binary :all: \
    --python-version 3.10 --python-platform aarch64-manylinux_2_35 \
    --constraint constraints/jetpack6.txt --requirements pyproject.toml

run_arm_python() {
    PYTHONPATH=$arm_prefix/wheels TOKENCUT_CACHE=$arm_prefix/cache NUMBA_CACHE_DIR=$arm_prefix/numba \
        qemu-aarch64-static -cpu cortex-a76 -L "$arm_prefix/aarch64-conda-linux-gnu/sysroot" \
        -E LD_LIBRARY_PATH="$arm_prefix/lib" "$arm_prefix/bin/python3.10" "$@"
}

image=$("$VENV/bin/python" -c 'import skimage.data; print(skimage.data.data_dir)')/coffee.png
detect_arguments=(-m tokencut_rt detect "$image" --size 128 --refine crf --json)
x86_result=$("$VENV/bin/python" "${detect_arguments[@]}" --precision fp32)
# At this size, `auto` would also compile and time the int8 kernels, which takes minutes under qemu.
arm_result=$(run_arm_python "${detect_arguments[@]}" --engine openvino)

"$VENV/bin/python" - "$x86_result" "$arm_result" <<'PYTHON'
import json
import sys

x86, arm = (json.loads(line)["objects"][0]["xyxy"] for line in sys.argv[1:])
print(f"x86-64 finds {x86}, and aarch64 {arm}")
# Rounding can move the CRF's edge by a pixel or two.
assert all(abs(a - b) <= 2 for a, b in zip(x86, arm, strict=True))
PYTHON

# The int8 kernels must select `sdot` there, and match the float32 keys of x86-64.
"$VENV/bin/python" - "$arm_prefix/expected.npz" <<'PYTHON'
import sys

import numpy as np

from tests.support.samples import load_photo
from tokencut_rt import TokenCut

frames = load_photo("coffee", (100, 170))[None]
engine = TokenCut(precision="fp32", device="cpu").engine
np.savez(sys.argv[1], frames=frames, keys=engine.compute_keys(frames))
PYTHON

# Less optimisation halves the compile time. tests/kernels checks the fully optimised assembly.
NUMBA_OPT=1 NUMBA_LOOP_VECTORIZE=0 run_arm_python - "$arm_prefix/expected.npz" <<'PYTHON'
import sys

import numpy as np

from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.engines.numba import NumbaEngine
from tokencut_rt.runtime.engines.validation import compare_outputs

expected, engine = np.load(sys.argv[1]), NumbaEngine(open_model("dino-s16"), "int8", 2)
assert "neon-dotprod" in engine.version, engine.version
error = compare_outputs("numba", "int8", engine.run(expected["frames"]), {"keys": expected["keys"]})
print(f"the int8 keys of Numba {engine.version} have a relative error of {error:.3f}")
assert error < 0.06
PYTHON
