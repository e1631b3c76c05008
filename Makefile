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

.PHONY: help demo test bench build lint format wheel clean configure packages test-packages
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

demo: build ## Run a checkpoint of the real shape on real text, on the GPU if there is one
	$(BUILD)/engram synth $(BUILD)/demo --table-size 1GB
	$(BUILD)/engram inspect $(BUILD)/demo
	head -n 90 examples/data/alice.ids | $(BUILD)/engram run $(BUILD)/demo --ids - \
	  --device auto --random-hidden 0 --repeat 3 --compare

test: tests_flag = -DENGRAM_TESTS=ON
test: test-packages $(peers) build ## Run every test
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(with_package) $(bin)/pytest $(PYTEST_ARGS)

bench: tests_flag = -DENGRAM_TESTS=ON
bench: test-packages $(peers) build ## Measure against the peers; ARGS=--help for more
	scripts/install-packages requirements/apt-bench.txt
	$(with_package) $(bin)/python -m bench --out $(BUILD)/bench --scratch $(BUILD)/scratch $(ARGS)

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

wheel: $(VENV)/wheel.done $(compiler) ## Write an sdist and a self-contained wheel to dist/
	rm -rf dist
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

# The links are names that nvcc and CMake expect of a toolkit, and that wheels cannot hold.
$(VENV)/cuda.done: requirements/cuda.txt | $(VENV)/bin/pip
	$(bin)/pip install --no-compile -q --upgrade --target $(VENV)/cuda -r $<
	ln -sfn lib $(toolkit)/lib64
	ln -sf libcudart.so.13 $(toolkit)/lib/libcudart.so
	touch $@
