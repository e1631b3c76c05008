# Each target does its own set-up on Debian or Ubuntu, as root or with sudo: system packages with
# apt, and Python packages in $(VENV). docs/install.md describes the variables.

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
found_nvcc := $(shell PATH="$$PATH:/usr/local/cuda/bin" command -v nvcc)
# An nvcc before 12.5 is passed over, as in cmake/Cuda.cmake.
old_nvcc := $(if $(found_nvcc),$(shell "$(found_nvcc)" --version | grep -E 'release (.|1[01]|12\.[0-4])[.,]'))
NVCC ?= $(if $(old_nvcc),,$(found_nvcc))
has_gpu := $(shell command -v nvidia-smi)
CUDA ?= $(if $(NVCC)$(old_nvcc)$(has_gpu),ON,OFF)
# For the wheel of the stable ABI, where PYTHON is 3.11. PYENV_VERSION lets pyenv's shims run.
ABI3_PYTHON ?= $(shell for v in 3.12 3.13 3.14; do \
  PYENV_VERSION=$$v python$$v -c 'import sys; print(sys.executable)' 2> /dev/null && break; done)

engines := $(abspath $(VENV))/engines
bin := $(abspath $(VENV))/bin
with_package := PYTHONPATH=$(abspath $(BUILD))/python
peers := $(VENV)/test.done $(if $(has_gpu),$(VENV)/gpu.done)

# Without a recent CUDA toolkit, PyPI's compiler is used. It has a folder of its own, since PyTorch
# puts other versions of the same libraries into the environment.
toolkit := $(abspath $(VENV))/cuda/nvidia/cu13
ifeq ($(CUDA)$(NVCC),ON)
override NVCC := $(toolkit)/bin/nvcc
compiler := $(VENV)/cuda.done
endif
cuda_flags := -DENGRAM_CUDA=$(CUDA) $(if $(filter ON,$(CUDA)),-DCMAKE_CUDA_COMPILER=$(NVCC))

.PHONY: help demo test test-engines bench build lint format wheel clean
.PHONY: add-wheel configure packages test-packages
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

demo: build ## Run a checkpoint of the real shape on real text, on the GPU if there is one
	$(BUILD)/engram synth $(BUILD)/demo --table-size 1GB
	$(BUILD)/engram inspect $(BUILD)/demo
	head -n 90 examples/data/alice.ids | $(BUILD)/engram run $(BUILD)/demo --ids - \
	  --device auto --random-hidden 0 --repeat 3 --compare

test: tests_flag = -DENGRAM_TESTS=ON
test: test-packages $(peers) build ## Run every test
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(with_package) $(bin)/pytest $(PYTEST_ARGS)

# An engine changes its process for good, so each file has its own. Without bytecode, every one of
# their processes would compile thousands of modules.
engine_pytest = env -u PYTHONDONTWRITEBYTECODE $(with_package):$(abspath tests):$(CURDIR) \
  $(engines)/bin/pytest -q --confcutdir=tests/engines

test-engines: $(VENV)/engines.done build ## Run the plug-ins inside vLLM and SGLang
	ls -r tests/engines/test_*.py | grep -v _gpu | \
	  CUDA_VISIBLE_DEVICES= xargs -n 1 -P $$(nproc) $(engine_pytest)
	$(if $(has_gpu),$(engine_pytest) $(patsubst %,tests/engines/test_vllm_%.py,gpu deepseek hy4))

bench: tests_flag = -DENGRAM_TESTS=ON
bench: $(if $(has_gpu),$(VENV)/engines.done)
bench: test-packages $(peers) build ## Measure against the peers; ARGS=--help for more
	scripts/install-packages requirements/apt-bench.txt
	$(with_package) ENGINE_PYTHON=$(engines)/bin/python \
	  $(bin)/python -m bench --out $(BUILD)/bench --scratch $(BUILD)/scratch $(ARGS)

build: configure ## Build the library, the command and the Python package
	cmake --build $(BUILD)

lint: $(VENV)/lint.done ## Check formatting, and Python's style and types
	scripts/install-packages requirements/apt-lint.txt
	$(native_files) | xargs clang-format-14 --dry-run --Werror
	$(bin)/ruff format --check
	$(bin)/ruff check
	$(bin)/mypy

format: $(VENV)/lint.done ## Format all code
	scripts/install-packages requirements/apt-lint.txt
	$(native_files) | xargs clang-format-14 -i
	$(bin)/ruff format

wheel: $(VENV)/wheel.done $(compiler) ## Write an sdist and self-contained wheels to dist/
	rm -rf dist
	$(MAKE) add-wheel
	@if ls dist/*-abi3-* > /dev/null 2>&1; then :; \
	elif [ -z "$(ABI3_PYTHON)" ]; then echo "The wheel for Python 3.12 and later needs ABI3_PYTHON."; \
	else $(MAKE) add-wheel PYTHON="$(ABI3_PYTHON)" VENV=$(VENV)/abi3 NVCC=$(NVCC) CUDA=$(CUDA); fi

add-wheel: $(VENV)/wheel.done
	CMAKE_ARGS="$(cuda_flags) $(CMAKE_ARGS)" $(bin)/python -m build --no-isolation -Cbuild-dir=build
	PATH=$(bin):$$PATH auditwheel repair --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl

clean: ## Remove what was built
	rm -rf $(BUILD) dist

native_files = git ls-files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh'

configure: $(VENV)/build.done $(compiler)
	cmake -S . -B $(BUILD) -G Ninja -DENGRAM_PYTHON=ON -DPython_EXECUTABLE=$(bin)/python \
	  $(tests_flag) $(cuda_flags) $(CMAKE_ARGS)

packages:
	scripts/install-packages apt-packages.txt

test-packages:
	scripts/install-packages apt-packages.txt requirements/apt-test.txt

$(VENV)/bin/pip: | packages
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.done: requirements/%.txt requirements/build.txt | $(VENV)/bin/pip
	$(bin)/pip install --no-compile -q -r $<
	touch $@

$(VENV)/gpu.done: requirements/gpu.txt $(VENV)/test.done
	$(bin)/pip install --no-compile -q --force-reinstall --no-deps -r $<
	touch $@

# vLLM brings 9 GB, which uv installs in a fraction of pip's time.
engine_install = $(bin)/uv pip install -q --no-cache --system-certs --python $(engines)
$(VENV)/engines.done: requirements/engines.txt requirements/sglang.txt requirements/tokenspeed.txt \
    | $(VENV)/bin/pip
	$(bin)/pip install -q "uv==0.13.*"
	$(bin)/python -m venv --without-pip $(engines)
	$(engine_install) -r requirements/engines.txt
	$(engine_install) --no-deps -r requirements/sglang.txt -r requirements/tokenspeed.txt
	touch $@

# The links are names that nvcc and CMake expect of a toolkit, and that wheels cannot hold.
$(VENV)/cuda.done: requirements/cuda.txt | $(VENV)/bin/pip
	$(bin)/pip install --no-compile -q --upgrade --target $(VENV)/cuda -r $<
	ln -sfn lib $(toolkit)/lib64
	ln -sf libcudart.so.13 $(toolkit)/lib/libcudart.so
	touch $@
