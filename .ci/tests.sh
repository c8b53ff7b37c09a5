#!/usr/bin/env bash
# Runs the test suite with every extra, where only a test that needs a GPU may skip.
#   tests.sh K/N        shard K of N of the test files, without the tests that need two CPUs
#   tests.sh multicore  those tests
#   tests.sh reference  the comparison with the authors' answers, which no shard includes
source "$(dirname "$0")/common.sh"
export TOKENCUT_STRICT=1

pytest=("$VENV/bin/python" -m pytest -q --durations 5)
if [ "${1:-}" = multicore ]; then
    mapfile -t files < <(grep -rl --include 'test_*.py' 'mark\.multicore' tests)
    "${pytest[@]}" -m multicore "${files[@]}"
elif [ "${1:-}" = reference ]; then
    "${pytest[@]}" tests/test_reference_answers.py
else
    # The node's tests need rclpy, and ros.sh runs them.
    mapfile -t files < <(find tests -name 'test_*.py' ! -path tests/ros/test_node.py ! -name test_reference_answers.py |
        sort | split --number "r/${1:-1/1}")
    "${pytest[@]}" -m "not multicore" "${files[@]}"
fi
