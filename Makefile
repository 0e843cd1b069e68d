PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint bench build

run: build
	$(BIN)/python -m hotrow.examples.ranking

test: build
	$(BIN)/python -m pytest -q

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $$(find pyx bench tests -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
	$(BIN)/mypy

bench: build
	$(BIN)/pip install -q -r bench/requirements.txt
	$(BIN)/python -m bench

build: $(VENV)/installed
	$(BIN)/python setup.py -q build_ext --inplace

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-build-isolation -e '.[examples]'
	touch $@
