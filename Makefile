# `make demo` and `make test` each build their environment on first use, with the versions in constraints.txt.

PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint docs outputs constraints

demo: .venv/.with-scvi
	$(BIN)/vae-eval demo

test: .venv/.with-dev
	$(BIN)/pytest $(TESTS)

lint: .venv/.with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.with-dev
	$(BIN)/sphinx-build -W --keep-going docs docs/_build/html

outputs: .venv/.with-dev
	rm -rf docs/_build
	$(MAKE) docs
	$(BIN)/python docs/_ext/kept_outputs.py

constraints: .venv/.with-dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(PIP_OPTIONS) -c constraints.txt --editable ".[$*]"
	touch $@
