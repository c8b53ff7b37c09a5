#!/usr/bin/env bash
# Runs the installation commands of docs/robots.md in a clean checkout, with what Ubuntu has: apt's
# Python and colcon, PEP 668, and pip 22.0.2. Debian has no ROS, so `rosdep` and `ros2` are replaced.
source "$(dirname "$0")/common.sh"

enter_clean_checkout robots
unset PYTHONPATH VIRTUAL_ENV
export PATH=/usr/bin:/bin PIP_QUIET=1 PIP_NO_COMPILE=0  # pip reads 0 as --no-compile

# `python3 -m venv DIRECTORY` gets the pip of Ubuntu 22.04.
python3() {
    /usr/bin/python3 "$@"
    [ "${2:-}" != venv ] || "${*: -1}/bin/python" -m pip install pip==22.0.2
}
sudo() { [ "$1 $2" = "apt install" ] && dpkg -s "${@:3}" >/dev/null; }
rosdep() { test -f "${*: -1}/tokencut_ros/package.xml"; }

# `ros2 launch PACKAGE FILE NAME:=VALUE...` checks what it would run. ros.sh runs the node itself.
ros2() {
    local prefix=${AMENT_PREFIX_PATH%%:*} argument interpreter
    for argument in "${@:4}"; do
        grep -q "<arg name=\"${argument%%:=*}\"" "$prefix/share/$2/launch/$3"
    done
    read -r interpreter <"$prefix/lib/$2/node"
    (cd / && "${interpreter#\#!}" -c 'import cv2, numba, openvino, scipy.ndimage, tokencut_ros, tokencut_rt.ros.worker')
    launched=true
}

launched=false
set +u  # as in a user's shell: colcon's setup.bash reads unset variables
eval "$(awk '/^```$/ && found { exit } found; /^```sh$/ { found = 1 }' docs/robots.md)"
"$launched"
