PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin
# One process runs Ray while the other loads models. With TEST_PROCESSES=0 the tests run one after another.
TEST_PROCESSES ?= 2
PYTEST := $(BIN)/pytest -n $(TEST_PROCESSES) --dist loadgroup --no-loadscope-reorder

.PHONY: serve install lint test test-slow test-compiled test-kernels test-gpu gpu-bundle gpu-counts bench bench-peers soak

serve: .venv/.base
	$(BIN)/modelyard serve $(CONFIG)

install: .venv/.dev

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# SLOW=1 adds the tests of test-slow, which takes less time than running the two in turn.
test: $(if $(SLOW),.venv/.slow,.venv/.dev)
	$(PYTEST) -m "$(if $(SLOW),,not slow and )not compiled and not gpu and not kernels"

# Needs chromium and curl on PATH.
test-slow: .venv/.slow
	$(PYTEST) -m "slow and not compiled"

# Every parity test on the compiled step. test-slow has one for each kind of step.
test-compiled: .venv/.dev
	TRITON_INTERPRET=1 $(BIN)/pytest -m compiled

# The GPU's kernels without a GPU: their numbers in Triton's interpreter, and their builds for four generations of cards.
test-kernels: .venv/.dev
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(PYTEST) -rs -m "kernels and not builds and not compiled" tests/engine/kernels
	$(PYTEST) -rs -m builds tests/engine/kernels

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu tests/engine/test_on_gpu.py
	$(BIN)/python -m benchmarks.engine

# A folder that checks and times the GPU path on a machine with a card and no network.
gpu-bundle: .venv/.dev
	$(BIN)/python -m benchmarks.gpu.bundle

gpu-counts: .venv/.dev
	$(BIN)/python -m benchmarks.gpu.counts

bench: bench-peers
	$(BIN)/python -m benchmarks $(PARTS)

bench-peers: .venv/.bench build/llama/convert_lora_to_gguf.py build/openvino/.installed

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak $(PARTS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.base

# text-generation asks for an old huggingface-hub, but works with ours.
.venv/.slow: .venv/.dev
	$(BIN)/pip install -e '.[dev,clients,browser]'
	$(BIN)/pip install --no-deps text-generation
	touch $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install -e '.[dev,bench]'
	touch $@

build/llama/convert_lora_to_gguf.py: | $(BIN)/pip
	benchmarks/build_llama.sh

# In an environment of its own, and without its telemetry package, which reports each import over the network.
build/openvino/.installed:
	$(PYTHON) -m venv build/openvino
	build/openvino/bin/pip install 'openvino-genai>=2026.4,<2027'
	build/openvino/bin/pip uninstall --yes openvino-telemetry
	touch $@
