#!/usr/bin/env bash
# Runs the fast tests with other dependency versions.
#   versions.sh lowest  Python 3.10 and the lowest versions that pyproject.toml allows, as on JetPack 6
#   versions.sh newest  the latest Python and the latest release of each dependency
source "$(dirname "$0")/common.sh"

name=$1
case $name in
lowest)
    python=3.10
    # timm needs torchvision, whose latest release would require the latest PyTorch.
    options=(--resolution lowest-direct --constraint constraints/jetpack6.txt "torchvision>=0.18" "psutil>=5.9")
    extras=test,video,bags,heic,cuda12,onnxruntime,plot,supervision,ray,torch
    tests=(tests)
    ;;
newest)
    python=3.15
    options=(hypothesis pytest scipy imageio lazy-loader tifffile)
    extras=video,bags,heic,cuda13
    tests=(tests/{cli,io,kernels,runtime/refine} tests/api/test_tokencut.py tests/test_stored_{answers,files}.py)
    ;;
esac

create_conda_env "python$python" "python=$python"
uv venv --quiet --clear --python "$TOOLS/python$python/bin/python" "$TOOLS/$name"
uv pip install --quiet --python "$TOOLS/$name" "${options[@]}" --editable ".[$extras]"
if [ "$name" = newest ]; then
    # scikit-image has no wheel for 3.15 and takes ten minutes to build. Its sample images load without that.
    uv pip install --quiet --python "$TOOLS/$name" --python-version 3.14 --only-binary :all: --no-deps scikit-image
fi
uv pip freeze --quiet --python "$TOOLS/$name" --exclude-editable | xargs

export TOKENCUT_DATA= NUMBA_CACHE_DIR=$TOOLS/numba-$name
pytest=("$TOOLS/$name/bin/python" -m pytest -q -rfE --disable-warnings)
"${pytest[@]}" -m "not slow and not multicore" "${tests[@]}"
if [ "$name" = lowest ]; then
    # PyTorch, Ray, OpenCV 4 and the deadlock of PyAV 17 have only slow tests.
    "${pytest[@]}" -m slow -k "test_keys_match_timm_dino or test_local_ray or (single_file and opencv) or deadlock" \
        tests/runtime/engines tests/labelling tests/export tests/io/decoding
fi
