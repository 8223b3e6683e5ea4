PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SGLANG_VENV := .venv-sglang
JOBS ?= 2

# With no GPU, pin the torch that CI tests. With one, pip picks the build, and Triton comes with it.
GPU := $(shell (nvidia-smi -L || test -e /dev/kfd) >/dev/null 2>&1 && echo yes)
TORCH := $(if $(GPU),torch,torch==2.13.0)
KERNEL_TOOLS := $(if $(GPU),,$(if $(filter Linux,$(shell uname)),triton==3.9.0 cupy-cuda13x==14.2.0 nvidia-cuda-nvrtc))
CPP := $(shell find fusedpool -name "*.h" -o -name "*.cpp") fusedpool/kernels/ops.py setup.py
TRITONS := 3.7.0 3.8.0
TRITON_SAMPLE := tests/runtime/test_volatile.py -k "free_segments or track"
CHAT := --burst 1200x600x250 --max-new-tokens 4096 --full-tokens 131072

.PHONY: help run test test-all test-slow test-triton-3.6 test-tritons test-stack test-sglang test-install grid state-grid conversation-grid twin-grid window-grid flag-grid agreement fingerprints sglang-upgrade soak tools lint format gpu-check gpu-pack bench bench-sglang bench-kernels

help: ## List these targets
	@awk -F':.*## ' '/^[a-z0-9.-]+:.*## /{printf "  %-16s %s\n", $$1, $$2}' Makefile

run: $(VENV)/built ## Build, then replay chat requests under stock's admission and under fusedpool's
	$(BIN)/fusedpool replay $(CHAT) --no-decode-reserve
	$(BIN)/fusedpool replay $(CHAT)

test: $(VENV)/dev ## Run the quick tests
	$(BIN)/pytest -q -n $(JOBS) -m "not slow and not sglang and not install" $(ARGS)

test-all: test test-slow test-triton-3.6 test-tritons test-sglang test-install ## Run every test

test-slow: $(VENV)/dev ## Run the compilers, sanitizers and long runs; those whose compiler is missing skip
	$(BIN)/pytest -q -n $(JOBS) -m "slow and not sglang" $(ARGS)

test-triton-3.6: $(VENV)/dev .cache/triton-3.6.0 ## Run the Triton tests again on the oldest supported version
	PYTHONPATH=$(CURDIR)/.cache/triton-3.6.0 $(BIN)/pytest -q -n $(JOBS) -m triton $(ARGS)

test-tritons: $(VENV)/dev $(TRITONS:%=.cache/triton-%) ## Compile a few kernels on Triton 3.7 and 3.8; ARGS="-m triton" runs all
	for version in $(TRITONS); do \
		PYTHONPATH=$(CURDIR)/.cache/triton-$$version $(BIN)/pytest -q -n $(JOBS) $(or $(ARGS),$(TRITON_SAMPLE)) || exit; done

# Not in test-all: without a CPU build to hand, each torch is several gigabytes.
test-stack: ## Run the quick tests on another stack, such as PYTHON=python3.10 STACK="torch==2.9.1 triton==3.7.0"
	$(PYTHON) -m venv --clear $(VENV)-stack
	$(VENV)-stack/bin/pip install -q $(filter-out triton%,$(STACK)) -e ".[dev]"
	$(if $(filter triton%,$(STACK)),$(VENV)-stack/bin/pip install -q --no-deps $(filter triton%,$(STACK)))
	$(VENV)-stack/bin/pytest -q -n $(JOBS) -m "not slow and not sglang and not install" $(ARGS)

test-sglang: $(SGLANG_VENV)/built ## Run the tests that need SGLang, on a CPU build of it (2.6 GB)
	SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo $(SGLANG_VENV)/bin/pytest -q -n $(JOBS) -m sglang tests/bench tests/test_benchmarks.py tests/sglang $(ARGS)

test-install: $(VENV)/dev ## Install the last commit from a wheel, the sdist and a git URL, and run each
	$(BIN)/pytest -q -m install tests/test_install.py $(ARGS)

grid: $(SGLANG_VENV)/built ## Count work, waits and retractions on SGLang's scheduler, stock beside fusedpool
	$(SGLANG_VENV)/bin/python -m tests.sglang.grid --jobs $(JOBS) $(ARGS)

state-grid: $(SGLANG_VENV)/built ## The same for Mamba models with few state slots, also beside stock's best flags
	$(SGLANG_VENV)/bin/python -m tests.sglang.state_grid --jobs $(JOBS) $(ARGS)

conversation-grid: $(SGLANG_VENV)/built ## The same for conversations that do not all fit in memory
	$(SGLANG_VENV)/bin/python -m tests.sglang.conversation_grid --jobs $(JOBS) $(ARGS)

twin-grid: $(SGLANG_VENV)/built ## The same for requests that bring one prefix together, such as samples of a prompt
	$(SGLANG_VENV)/bin/python -m tests.sglang.twin_grid --jobs $(JOBS) $(ARGS)

window-grid: $(SGLANG_VENV)/built ## The same for long prompts in small window pools
	$(SGLANG_VENV)/bin/python -m tests.sglang.window_grid --jobs $(JOBS) $(ARGS)

flag-grid: $(SGLANG_VENV)/built ## The grids' traffic with drafts, priorities, a pipeline and SGLang's other scheduling flags
	$(SGLANG_VENV)/bin/python -m tests.sglang.flag_grid --jobs $(JOBS) $(ARGS)

agreement: $(SGLANG_VENV)/built ## Count passes, running requests and retractions, a replay beside SGLang's scheduler
	$(SGLANG_VENV)/bin/python -m tests.sglang.agreement $(ARGS)

fingerprints: $(SGLANG_VENV)/built ## Record the code of SGLang's that each feature now relies on
	$(SGLANG_VENV)/bin/python -m tests.sglang.relied_on

sglang-upgrade: $(SGLANG_VENV)/built ## Diff and test each feature against another SGLang: TO=1.0.2, or TO=its package's folder
	$(SGLANG_VENV)/bin/python -m tests.sglang.upgrade $(or $(TO),$(error name a release or a folder: TO=1.0.2))

soak: $(VENV)/dev ## Run millions of random operations, with faults, beside the reference: serial, then parallel
	$(BIN)/python -m tests.soak $(ARGS)

tools: .cache/hip ## Install the AMD compilers that some tests need (Debian, with micromamba)
	command -v clang-22 >/dev/null || (apt-get update -qq && apt-get install -y -qq clang-22)

lint: $(VENV)/dev ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/dev ## Format the Python code
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .

gpu-check: ## On a GPU, with no network: check kernels, streams and engines, then time them, into gpu-check.txt
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tests.gpu_check $(ARGS)

gpu-pack: ## Pack SGLang into .gpu/ (40 MB), for gpu-check on a machine that lacks it and has no network
	$(PYTHON) -m tests.gpu_check.pack pack

bench: $(VENV)/built ## Time each operation beside a plain-PyTorch baseline
	$(BIN)/fusedpool bench $(ARGS)

bench-sglang: $(SGLANG_VENV)/built ## Time each operation beside stock SGLang
	SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo $(SGLANG_VENV)/bin/fusedpool bench $(ARGS)

bench-kernels: $(VENV)/built ## Run one of the measurements in benchmarks/, such as ARGS=floors
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/built: pyproject.toml $(CPP)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

$(VENV)/dev: $(VENV)/built
	$(BIN)/pip install -q $(TORCH) $(KERNEL_TOOLS) -e ".[dev]"
	touch $@

$(SGLANG_VENV)/installed: $(wildcard tests/sglang/rig/*.*) fusedpool/bench/empty_packages.py
	bash tests/sglang/rig/install.sh $(SGLANG_VENV)
	touch $@

$(SGLANG_VENV)/built: $(SGLANG_VENV)/installed pyproject.toml $(CPP)
	$(SGLANG_VENV)/bin/pip install -q --no-deps --no-build-isolation -e .
	$(SGLANG_VENV)/bin/pip install -q hypothesis python-dateutil xopen webencodings
	touch $@

.cache/triton-%: | $(VENV)/built
	$(BIN)/pip install -q --no-deps --no-compile --target $@ triton==$*

.cache/hip:
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge hip-runtime-amd=6.3.3
