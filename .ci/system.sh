#!/usr/bin/env bash
# Installs the Debian packages and uv. It needs root; the other steps also need micromamba.
source "$(dirname "$0")/common.sh"

packages=(
    g++ make cmake ninja-build binutils iproute2 util-linux libstb-dev chromium qemu-user-static
    gstreamer1.0-tools gstreamer1.0-plugins-base gstreamer1.0-plugins-good
    python3-venv python3-colcon-{core,bash,recursive-crawl,ros}
)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi

if [ ! -x "$TOOLS/uv/bin/uv" ]; then
    python3 -m pip install --quiet --root-user-action ignore --upgrade --target "$TOOLS/uv" uv
fi
