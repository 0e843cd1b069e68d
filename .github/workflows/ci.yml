name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # One Python is enough for these, and what mypy says depends on the NumPy that each gets.
      - run: .ci/run test ${{ matrix.python == '3.11' && 'lint docs' || '' }}

  # hotrow relies on details of torch and Python, so it is also installed as a user would, beside the oldest and the newest.
  installed:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - python: "3.10"
            pins: torch==2.11.0 numpy==1.26.4 pyarrow==18.0.0 duckdb==1.3.2
          - python: "3.15"
            pins: ""
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install ".[examples]" ${{ matrix.pins }} hypothesis ml_dtypes pandas polars pytest
      - run: python -m hotrow.examples.ranking
      - run: python -m pytest -q tests/integration tests/twins tests/store/test_{endings,old_pickles,releases}.py
