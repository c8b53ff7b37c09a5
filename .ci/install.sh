#!/usr/bin/env bash
# Installs the environment with every extra, and the programs that its tests call.
source "$(dirname "$0")/common.sh"

[ -d "$VENV" ] || uv venv --quiet --seed --python "python$(<.python-version)" "$VENV"
uv pip install --quiet --python "$VENV" --editable ".[dev]"
uv pip install --quiet --python "$VENV" --no-build-isolation pydensecrf2
touch "$VENV/installed"  # stops make from reinstalling it

# install_tensorrt_bindings VERSION PYTHON: tests check their signatures without TensorRT's libraries.
install_tensorrt_bindings() {
    local directory=$VENV/tensorrt-bindings/$1
    uv pip install --quiet --python "$2" --no-deps --target "$directory" "tensorrt-cu12-bindings==$1"
    ln -sf "$(realpath "$2")" "$directory/python"
}
create_conda_env python3.10 python=3.10
install_tensorrt_bindings 10.3.0 "$TOOLS/python3.10/bin/python"  # JetPack 6's
install_tensorrt_bindings 11.4.0.106 "$VENV/bin/python"

# Third-party data set loaders, to test `tokencut label`. They are not on the import path.
uv pip install --quiet --python "$VENV" --no-deps --target "$VENV/loaders" \
    ultralytics==8.4.190 datumaro==1.13.12 \
    cachetools imagesize json-stream json-stream-rs-tokenizer lxml orjson shapely

create_conda_env mediamtx mediamtx=1.17
bash .ci/deploy
