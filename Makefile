# Every target installs what it needs, into $(CACHE) and build/.
CACHE := $(or $(GPUHOOK_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpuhook)
MACHINE := $(shell uname -m)
# The one fact of hook/architecture.py that is needed before there is a Python to read it.
CONDA_PLATFORM := linux-$(if $(filter x86_64,$(MACHINE)),64,$(MACHINE))

# A Python and a compiler for glibc 2.28, so that the bundle runs on RHEL 8.
PYTHON_SPEC := python=3.13
compiler_specs = gcc_$(1)=14 sysroot_$(1)=2.28
TOOLCHAIN_SPECS := $(PYTHON_SPEC) pip $(call compiler_specs,$(CONDA_PLATFORM))
TOOLCHAIN := $(CACHE)/toolchain
VENV := build/venv
PYTHON := $(VENV)/bin/python
TOOL_PREFIX := $(TOOLCHAIN)/bin/$(MACHINE)-conda-linux-gnu-
COMPILER := CC=$(TOOL_PREFIX)gcc LDSHARED="$(TOOL_PREFIX)gcc -shared"

# Containers and labs need root.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo env GPUHOOK_CACHE=$(CACHE) PYTHONDONTWRITEBYTECODE=1)
LAB := $(AS_ROOT) $(PYTHON) -m tests.lab

export GPUHOOK_CACHE := $(CACHE)
export PIP_CACHE_DIR := $(CACHE)/pip
export PIP_DISABLE_PIP_VERSION_CHECK := 1

SOURCES := $(shell find hook cgroups ctypes_nvml -name __pycache__ -prune -o -type f ! -name '*.so' -print)
NATIVE := build/native.done
BUNDLE := dist/gpuhook/bin/gpuhook
TARGET_SOURCES := packaging/targets.py packaging/binaries.py
BUNDLE_SOURCES := $(NATIVE) $(SOURCES) $(TARGET_SOURCES) $(wildcard packaging/bundle/* packaging/launcher/*)

# What `bundle`, `packages` and `image` are for. A cross build goes in a directory within dist/.
ARCH := $(MACHINE)
ifeq ($(ARCH),$(MACHINE))
ARCHES := $(MACHINE)
DISTS := dist
else
include build/architectures.mk
ARCHES := $(ARCH_$(ARCH))
DISTS := $(foreach arch,$(ARCHES),$(DIST_$(arch)))
$(if $(ARCH_CHOICES),$(if $(DISTS),,$(error no processor is named '$(ARCH)'; ARCH is one of: $(ARCH_CHOICES))))
endif
BUNDLES := $(DISTS:%=%/gpuhook/bin/gpuhook)

.DELETE_ON_ERROR:
.PHONY: help env bundle wheel demo test test-unit test-system test-load test-slow test-gpu bench lint clean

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

bundle: $(BUNDLES) ## Build dist/gpuhook/ (ARCH=arm64, amd64 or all)

build_bundle = PATH="$(abspath $(VENV))/bin:$$PATH" $(1)/bin/python -B packaging/bundle/build.py $(2)

$(BUNDLE): $(BUNDLE_SOURCES)
	$(call build_bundle,$(VENV),$(MACHINE))

dist/%/gpuhook/bin/gpuhook: build/%/venv/.done $(BUNDLE_SOURCES)
	$(call build_bundle,build/$*/venv,$*)

build/architectures.mk: hook/architecture.py packaging/targets.py | $(VENV)/.done
	$(PYTHON) -B packaging/targets.py >$@

# The target's Python, a cross compiler, and the very same release of Python to run here.
.PRECIOUS: build/%/venv/.done
build/%/venv/.done: $(VENV)/.done
	packaging/conda-env.sh --platform $(CONDA_$*) $(CACHE)/$*/python $(PYTHON_SPEC)
	packaging/conda-env.sh $(CACHE)/$*/toolchain $(call compiler_specs,$(CONDA_$*)) \
		python==$$(basename $(CACHE)/$*/python/conda-meta/python-3.* | cut -d- -f2)
	$(CACHE)/$*/toolchain/bin/python -m venv --clear --without-pip $(@D)
	realpath $(VENV)/lib/python3*/site-packages >$$(echo $(@D)/lib/python3*/site-packages)/tools.pth
	touch $@

wheel: $(VENV)/.done ## Build a wheel in dist/
	$(COMPILER) $(PYTHON) -m build --quiet

demo: $(BUNDLE) ## Start a GPU container, on this host's GPU or in the lab
	$(AS_ROOT) $(PYTHON) -m tests.demo

test: test-unit test-system ## Run the unit tests, and the system tests in the lab

test-unit: $(NATIVE)
	$(AS_ROOT) $(PYTHON) -m pytest -q -p no:cacheprovider tests/unit

test-system: $(BUNDLE)
	$(LAB) setup
	$(LAB) test

test-load: $(BUNDLE) ## 1,000 starts, 1,000 updates and reloads, and random kills
	$(LAB) setup
	$(LAB) test --slow tests/system/test_load.py -rP

test-slow: $(BUNDLE) ## Every system test but arm64's, with the slow ones
	$(LAB) setup
	$(LAB) test --slow --ignore=tests/system/test_platforms_arm64.py

# A bundle that was built elsewhere is used as it is, so that this works with no network.
test-gpu: $(if $(wildcard $(BUNDLE)),$(if $(wildcard $(PYTHON)),$(BUNDLE)),$(BUNDLE)) ## Check against a real GPU
	python3 tests/gpu/checks.py

bench: $(BUNDLE) ## Time starts against plain runc (SCENES, ROUNDS, IN, RUNTIMES, TOOLKIT)
	$(AS_ROOT) $(PYTHON) -m tests.bench $(SCENES) $(addprefix --rounds=,$(ROUNDS)) \
		$(addprefix --lab=,$(IN)) $(addprefix --runtime=,$(RUNTIMES)) $(addprefix --toolkit=,$(TOOLKIT))

lint: $(NATIVE) ## Run ruff, mypy and the import contracts
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy --strict
	$(VENV)/bin/lint-imports --no-cache

clean: ## Remove build products, and keep the cache
	rm -rf build dist *.egg-info hook/linux/*.so cgroups/*.so

include $(wildcard make/*.mk)
