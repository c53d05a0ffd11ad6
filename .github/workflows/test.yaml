name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # On Apple Silicon, numba and torch can clash over OpenMP.
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
        with: { persist-credentials: false }
      - uses: actions/setup-python@v5
        with: { python-version-file: .python-version, cache: pip }
      - run: pip install ".[test]"
      - run: pytest
      - run: vae-eval demo

  lint-docs-build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { persist-credentials: false }
      - uses: actions/setup-python@v5
        with: { python-version-file: .python-version, cache: pip }
      - run: pip install -e ".[docs]" build import-linter mypy ruff twine
      - run: ruff check && ruff format --check && mypy && lint-imports
      - run: sphinx-build -W docs docs/_build/html
      - run: python -m build && twine check --strict dist/*
