# Every target sets up what it needs in .venv. Only Python 3.11 or later and make have to be there.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
PIP_FLAGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal
DEMO := docs/examples/attention.py:example

.PHONY: demo test test-all golden bench lint format

demo: $(VENV)/.installed
	$(BIN)/fxhlo dump $(DEMO)
	$(BIN)/fxhlo check $(DEMO) --dynamic batch,length --at batch=5,length=11

test: $(VENV)/.installed-test
	$(PYTEST)

# Adds the long sweeps and the pretrained models, which it downloads.
test-all: $(VENV)/.installed-test
	$(PYTEST) -m ""

golden: $(VENV)/.installed-test
	$(BIN)/python -m pytest tests/golden --update-golden

bench: $(VENV)/.installed-bench
	$(BIN)/python -m tools.bench

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/mypy --package tools.bench

format: $(VENV)/.installed-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# A stamp is written last, so an interrupted install starts again.
$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("fxhlo needs Python 3.11 or later: try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch and jax, which takes a few minutes the first time"
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) ".[$*]"
	@touch $@
