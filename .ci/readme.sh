#!/usr/bin/env bash
# Runs the README's two commands in a clean checkout, with no extras and no evaluation data, and
# with GStreamer installed, as on a Jetson.
source "$(dirname "$0")/common.sh"

enter_clean_checkout readme
unset TOKENCUT_DATA TOKENCUT_STRICT PYTHONPATH VENV
command -v gst-launch-1.0 >/dev/null

time make demo
test -s out/demo.jpg
time make test
