VENV ?= .venv
BIN := $(VENV)/bin

# A Jetson uses the system's TensorRT and OpenCV, which need NumPy 1. JetPack 7 starts at R38.
TEGRA_RELEASE ?= /etc/nv_tegra_release
JETSON_LINUX := $(shell sed -n 's/.* R\([0-9]*\) .release.*/\1/p' $(TEGRA_RELEASE) 2>/dev/null)
ifneq ($(JETSON_LINUX),)
JETPACK := $(shell [ $(JETSON_LINUX) -lt 38 ] && echo 6 || echo 7)
PYTHON ?= /usr/bin/python3
CUDA := $(if $(filter 6,$(JETPACK)),12,13)
VENV_OPTIONS ?= --system-site-packages
PIP_OPTIONS ?= --constraint constraints/jetpack$(JETPACK).txt
else
PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
# Drivers from 610 print "CUDA UMD Version". A driver for a later CUDA also runs CUDA 13.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA \(UMD \)*Version: *\([0-9]*\).*/\2/p')
CUDA := $(shell v=$(or $(DRIVER_CUDA),0); [ $$v -ge 13 ] && echo 13 || { [ $$v -eq 12 ] && echo 12; })
endif
GPU_EXTRA := ,gpu$(CUDA)
EXTRAS ?= test$(if $(CUDA),$(GPU_EXTRA))

IMAGES ?= carry/data
PRESET ?= default
BENCHMARKS ?= frame host_time overlap int8_backbone methods solvers detector footage live features accuracy empty_scenes single_file

.PHONY: demo test test-all lint docs bench gpu-pack gpu-check

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -m "not slow"

test-all: $(VENV)/installed
	$(BIN)/python -m pytest -q

# This target needs the dev extra.
lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/installed
	test -x $(BIN)/mkdocs || $(BIN)/pip install --quiet $(PIP_OPTIONS) --editable ".[docs]"
	$(BIN)/mkdocs build --strict

bench: $(VENV)/installed
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --editable ".[bench]"
	$(BIN)/pip install --quiet --no-build-isolation pydensecrf2
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

gpu-pack: $(VENV)/installed
	$(BIN)/python -m benchmarks.gpu_pack --preset $(PRESET)

# This target installs nothing, so that it runs from a bare checkout with no network.
gpu-check:
	TOKENCUT_DATA=$${TOKENCUT_DATA:-carry} $(or $(wildcard $(BIN)/python),python3) -m benchmarks.gpu_check \
		--images "$(IMAGES)" $(if $(WEIGHTS),--weights "$(WEIGHTS)") \
		$(if $(REPORT),--out "$(REPORT)") $(if $(LIMIT),--seconds $(LIMIT))

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV_OPTIONS) $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --editable ".[$(EXTRAS)]"
	touch $@
