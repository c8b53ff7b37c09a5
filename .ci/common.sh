# Sourced by every step. Each step also runs alone, once system.sh and install.sh have run.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

TOOLS=${TOKENCUT_CI_TOOLS:-$PWD/.venv-tools}  # programs, other environments, caches and logs
VENV=${VENV:-$PWD/.venv}                      # the environment with every extra
export TOKENCUT_DATA=${TOKENCUT_DATA:-$PWD/../shared}
export TOKENCUT_CACHE=$TOOLS/cache
export PATH=$TOOLS/uv/bin:$TOOLS/mediamtx/bin:$PATH
export UV_SYSTEM_CERTS=1 UV_PYTHON_DOWNLOADS=never UV_HTTP_TIMEOUT=300
unset PYTHONDONTWRITEBYTECODE  # otherwise each new process compiles PyTorch's modules again

# create_conda_env NAME ARGUMENT...: installs conda-forge packages in $TOOLS/NAME, if it is missing.
create_conda_env() {
    local prefix=$TOOLS/$1
    shift
    [ -f "$prefix/installed" ] && return
    rm -rf "$prefix"
    flock "$TOOLS/conda.lock" micromamba create --quiet --yes --prefix "$prefix" -c conda-forge "$@"
    touch "$prefix/installed"
}

# enter_clean_checkout NAME: copies the files that git does not ignore to $TOOLS/NAME, and enters it.
enter_clean_checkout() {
    local checkout=$TOOLS/$1
    rm -rf "$checkout"
    mkdir -p "$checkout"
    git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -cT - | tar -xC "$checkout"
    cd "$checkout"
}
