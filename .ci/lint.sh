#!/usr/bin/env bash
# Runs ruff on all code, and import-linter and mypy on the package.
source "$(dirname "$0")/common.sh"

make --no-print-directory lint VENV="$VENV"
