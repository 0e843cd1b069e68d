PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# torch looks for ninja there.
export PATH := $(abspath $(BIN)):$(PATH)
# Most of torch is never imported, so bytecode is written on first import instead of by pip.
INSTALL := $(BIN)/pip install -q --no-compile --disable-pip-version-check
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-aarch64 sanitize lint lint-source lint-stubs docs bench gpu-check build compile emulation seaweedfs

run: build
	$(BIN)/python -m hotrow.examples.ranking

test: build emulation $(VENV)/peers $(if $(filter 1,$(HOTROW_REQUIRE_S3)),seaweedfs)
	$(BIN)/python -m tests

# The S3 server of tests/publishing. Without it those tests are skipped, or with HOTROW_REQUIRE_S3=1 they fail.
# Release 4.18 holds writes back for its first 15 s.
seaweedfs: build/seaweedfs/bin/weed
build/seaweedfs/bin/weed:
	micromamba create -q -y -p $(CURDIR)/build/seaweedfs --override-channels -c conda-forge seaweedfs=4.09

emulation: $(VENV)/buildable
	$(BIN)/python -c "from tests.gpu import emulation; emulation.library()"

test-aarch64: $(VENV)/installed
	PYTHON=$(BIN)/python .ci/aarch64

# The CPU's tests, or `RUN="-m tests.store.fuzz"`, on a copy of the package built with AddressSanitizer and UBSan.
# libstdc++ is preloaded for torch's exceptions. Python keeps memory until it exits, which would be reported as leaks.
RUN ?= -m tests --cpu-only --capture=sys
SANITIZED := build/sanitized
sanitize: $(VENV)/installed
	HOTROW_SANITIZE=1 HOTROW_CUDA=0 $(BIN)/python setup.py -q build --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=8 UBSAN_OPTIONS=print_stacktrace=1 \
		PYTHONPATH=$(CURDIR)/$(SANITIZED)/lib $(BIN)/python $(RUN)

# Beside `make test`, these take the time in which the tests wait for the disk or for their own processes.
YIELDING := nice -n 19 $(BIN)
lint: lint-source lint-stubs

# cython-lint would start pycodestyle once for each file, with these checks left out.
CYTHON_SOURCES = $$(find pyx bench tests -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
NOT_FOR_CYTHON = $$($(BIN)/python -c 'from cython_lint.cython_lint import PYCODESTYLE_CODES as codes; print(*codes, sep=",")')
lint-source: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(YIELDING)/cython-lint --no-pycodestyle $(CYTHON_SOURCES)
	$(YIELDING)/pycodestyle --max-line-length=120 --ignore=$(NOT_FOR_CYTHON) $(CYTHON_SOURCES)
	$(YIELDING)/mypy

lint-stubs: build
	$(YIELDING)/python -m mypy.stubtest --concise --ignore-missing-stub --ignore-disjoint-bases --mypy-config-file .ci/stubtest.ini \
		$(subst /,.,$(patsubst python/%.pyi,%,$(shell find python -name '*.pyi')))

# The manual as a web site, in build/site. It reads the docstrings from the source, so nothing has to be compiled.
docs: $(VENV)/documentable
	$(YIELDING)/zensical build --clean --strict

bench: build $(VENV)/peers
	$(INSTALL) -r bench/requirements.txt
	$(INSTALL) --no-deps torch-rechub==0.9.0  # its dependencies would bring another torch
	$(BIN)/python -m bench --json build/bench.json

# It installs nothing, so it needs no network: $(PYTHON) must have requirements-dev.txt, with a CUDA build of torch.
ON_GPU := $(PYTHON) -m pytest -q --backend cuda
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
	--kernel-name kns=hotrow
# Those that need no peer but torch, and compile nothing.
CPU_SUITES ?= embeddings dense normalization dropout attention_options
gpu-%: export PYTHONPATH := $(CURDIR)/python
gpu-%: export TORCH_EXTENSIONS_DIR ?= $(CURDIR)/build/torch_extensions
gpu-check: export OMP_NUM_THREADS := 2
gpu-check:
	HOTROW_CUDA=1 $(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -c "from hotrow.gpu.device import resolve; print(resolve('cuda'))"
	$(MAKE) -j -O gpu-own gpu-operators gpu-tables gpu-memcheck gpu-racecheck gpu-examples
	$(MAKE) -j1 gpu-bench gpu-host-bench

gpu-own:
	$(ON_GPU) tests/gpu tests/sharded/test_device.py
gpu-operators:
	$(ON_GPU) tests/attention tests/dense tests/jagged tests/normalization tests/retrieval
gpu-tables:
	$(ON_GPU) tests/embeddings tests/cache tests/living tests/store/test_persistence.py tests/store/test_exchange.py \
		tests/storage/test_every_storage.py::TestStorage::test_in_one_process
gpu-memcheck gpu-racecheck:
	$(SANITIZE) --tool $(@:gpu-%=%) $(ON_GPU) -m sanitized tests/gpu
gpu-examples:
	$(PYTHON) -m hotrow.examples.ranking --device cuda
	$(PYTHON) -m hotrow.examples.next_item --device cuda --epochs 2 --model hstu
	$(PYTHON) -m hotrow.examples.next_item --device cuda --epochs 2 --model sasrec
gpu-bench:
	$(PYTHON) -m bench --seconds 0.1 --json build/gpu.json $(basename $(notdir $(wildcard bench/suites/cuda*.py)))
# A GPU's host has many cores, which shows how the CPU back end scales.
gpu-host-bench:
	for threads in 1 4 16; do OMP_NUM_THREADS=$$threads $(PYTHON) -m bench --seconds 0.1 --threads $$threads \
		--json build/cpu-$$threads.json $(CPU_SUITES) || exit; done

# Compiling needs only the build's requirements, so `make -j` installs the rest meanwhile.
build: $(VENV)/installed compile

compile: $(VENV)/buildable
	$(BIN)/python setup.py -q build_ext --inplace

$(VENV)/buildable: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -c requirements-dev.txt setuptools Cython numpy
	touch $@

$(VENV)/installed: $(VENV)/buildable
	HOTROW_COMPILE=0 $(INSTALL) --no-build-isolation -r requirements-dev.txt -e '.[examples,s3]'
	$(BIN)/python -c "import hypothesis, pytest, torch._dynamo"  # writes their bytecode
	touch $@

$(VENV)/peers: $(VENV)/installed requirements-peers.txt
	$(INSTALL) -r requirements-peers.txt
	$(INSTALL) --no-deps torchrec==1.9.2  # its dependencies would bring the CUDA build of FBGEMM
	touch $@

# Beside `make test` it waits for the peers, so that two pips do not write one package at once.
$(VENV)/documentable: $(VENV)/installed requirements-docs.txt | $(if $(filter test,$(MAKECMDGOALS)),$(VENV)/peers)
	$(INSTALL) -r requirements-docs.txt
	touch $@
