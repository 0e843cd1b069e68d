PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# torch looks for ninja there.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: run test test-aarch64 sanitize lint bench gpu-check build

run: build
	$(BIN)/python -m hotrow.examples.ranking

test: build
	$(BIN)/python -m pytest -q

test-aarch64: $(VENV)/installed
	PYTHON=$(BIN)/python .ci/aarch64

# The CPU's tests, or `RUN="-m tests.store.fuzz"`, on a copy of the package built with AddressSanitizer and UBSan.
# libstdc++ is preloaded for torch's exceptions. Python keeps memory until it exits, which would be reported as leaks.
RUN ?= -m pytest -q --capture=sys --ignore=tests/gpu
SANITIZED := build/sanitized
sanitize: $(VENV)/installed
	HOTROW_SANITIZE=1 HOTROW_CUDA=0 $(BIN)/python setup.py -q build --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=8 UBSAN_OPTIONS=print_stacktrace=1 \
		PYTHONPATH=$(CURDIR)/$(SANITIZED)/lib $(BIN)/python $(RUN)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $$(find pyx bench tests -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --concise --ignore-missing-stub --ignore-disjoint-bases --mypy-config-file pyproject.toml \
		$(subst /,.,$(patsubst python/%.pyi,%,$(shell find python -name '*.pyi')))

bench: build
	$(BIN)/pip install -q -r bench/requirements.txt
	$(BIN)/pip install -q --no-deps torchrec==1.8.0  # its dependencies would bring the CUDA build of FBGEMM
	$(BIN)/python -m bench

# It installs nothing, so it needs no network: $(PYTHON) must have requirements-dev.txt, with a CUDA build of torch.
ON_GPU := $(PYTHON) -m pytest -q --backend cuda
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
	--kernel-name kns=hotrow
gpu-check: export PYTHONPATH := $(CURDIR)/python
gpu-check: export OMP_NUM_THREADS := 2
gpu-check:
	HOTROW_CUDA=1 $(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -c "from hotrow.gpu.device import resolve; print(resolve('cuda'))"
	$(MAKE) -j -O gpu-own gpu-operators gpu-tables gpu-memcheck gpu-racecheck
	$(PYTHON) -m bench --seconds 0.1 --json build/gpu.json $(basename $(notdir $(wildcard bench/suites/cuda*.py)))

gpu-own:
	$(ON_GPU) tests/gpu tests/sharded/test_device.py
gpu-operators:
	$(ON_GPU) tests/attention tests/dense tests/jagged tests/normalization
gpu-tables:
	$(ON_GPU) tests/embeddings tests/cache tests/store/test_persistence.py tests/store/test_exchange.py
gpu-memcheck gpu-racecheck:
	$(SANITIZE) --tool $(@:gpu-%=%) $(ON_GPU) -m sanitized tests/gpu

build: $(VENV)/installed
	$(BIN)/python setup.py -q build_ext --inplace

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-build-isolation -e '.[examples]'
	touch $@
