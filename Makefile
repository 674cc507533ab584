# Every target installs what it needs, into $(CACHE) and build/.
CACHE := $(or $(GPUHOOK_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpuhook)
ARCH := $(shell uname -m)
CONDA_PLATFORM := linux-$(if $(filter x86_64,$(ARCH)),64,$(ARCH))

# A Python and a compiler for glibc 2.28, so that the bundle runs on RHEL 8.
TOOLCHAIN_SPECS := python=3.13 pip gcc_$(CONDA_PLATFORM)=14 sysroot_$(CONDA_PLATFORM)=2.28
TOOLCHAIN := $(CACHE)/toolchain
VENV := build/venv
PYTHON := $(VENV)/bin/python
TOOL_PREFIX := $(TOOLCHAIN)/bin/$(ARCH)-conda-linux-gnu-
COMPILER := CC=$(TOOL_PREFIX)gcc LDSHARED="$(TOOL_PREFIX)gcc -shared"

export GPUHOOK_CACHE := $(CACHE)
export PIP_CACHE_DIR := $(CACHE)/pip
export PIP_DISABLE_PIP_VERSION_CHECK := 1

SOURCES := $(shell find hook cgroups ctypes_nvml -name __pycache__ -prune -o -type f ! -name '*.so' -print)
NATIVE := build/native.done
BUNDLE := dist/gpuhook/bin/gpuhook

.DELETE_ON_ERROR:
.PHONY: help env bundle wheel test test-unit test-system lint clean

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | sort | expand -t 16

env: $(NATIVE) ## Set up build/venv, for work on the source

$(VENV)/.done: packaging/requirements.txt $(if $(wildcard $(TOOLCHAIN)/.specs),,no-toolchain)
	packaging/conda-env.sh $(TOOLCHAIN) $(TOOLCHAIN_SPECS)
	$(TOOLCHAIN)/bin/python -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --quiet -r $<
	ln -sf $(TOOL_PREFIX)* $(VENV)/bin/
	touch $@

.PHONY: no-toolchain

$(NATIVE): $(VENV)/.done packaging/native.py
	$(COMPILER) $(PYTHON) setup.py --quiet build_ext --inplace --force
	touch $@

bundle: $(BUNDLE) ## Build dist/gpuhook/

$(BUNDLE): $(NATIVE) $(SOURCES) $(wildcard packaging/bundle/* packaging/launcher/*)
	PATH="$(abspath $(VENV))/bin:$$PATH" $(PYTHON) -B packaging/bundle/build.py $(TOOL_PREFIX)

wheel: $(VENV)/.done ## Build a wheel in dist/
	$(COMPILER) $(PYTHON) -m build --quiet

test: test-unit test-system ## Run the unit tests, and the system tests in the lab (as root)

test-unit: $(NATIVE)
	$(PYTHON) -m pytest -q tests/unit

test-system: $(BUNDLE)
	$(PYTHON) -m tests.lab setup
	$(PYTHON) -m tests.lab test

lint: $(NATIVE) ## Run ruff and mypy
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy --strict

clean: ## Remove build products, and keep the cache
	rm -rf build dist *.egg-info hook/linux/*.so cgroups/*.so

include $(wildcard make/*.mk)
