#!/usr/bin/env bash
# Builds the manual in strict mode, so a broken link or a docstring that contradicts its signature fails.
source "$(dirname "$0")/common.sh"

make --no-print-directory docs VENV="$VENV"
