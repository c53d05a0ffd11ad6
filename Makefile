# `make demo` and `make test` each build their environment on first use.
# The pinned stack is Python 3.11 with scvi-tools 1.4; `make test-latest` takes the newest of everything on 3.13.

PYTHON ?= python3
LATEST_PYTHON ?= python3.13
BIN := .venv/bin
# The pins were resolved for Python 3.11. Other versions get the package's own ranges.
PINS = $(shell $(BIN)/python -c "import sys; print('-c constraints.txt' if sys.version_info[:2] == (3, 11) else '')")

.PHONY: demo test test-latest lint docs constraints

demo: .venv/.with-scvi
	$(BIN)/vae-eval demo

test: .venv/.with-dev
	$(BIN)/pytest $(TESTS)

test-latest: .venv-latest/.with-test
	.venv-latest/bin/pytest $(TESTS)

lint: .venv/.with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.with-dev
	$(BIN)/sphinx-build -W --keep-going docs docs/_build/html

constraints: .venv/.with-dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(PIP_OPTIONS) $(PINS) --editable ".[$*]"
	touch $@

.venv-latest/.with-test: pyproject.toml
	$(LATEST_PYTHON) -m venv .venv-latest
	.venv-latest/bin/pip install --quiet --no-compile --upgrade --editable ".[test]"
	touch $@
