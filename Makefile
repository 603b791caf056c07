PYTHON ?= python3
BIN := .venv/bin
# The pin comes first, so that no other package chooses a torch of its own.
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-myosuite

demo: .venv/base
	$(BIN)/briskrl train ppo CartPole-v1 --steps 100_000

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

# MyoSuite needs an older Gymnasium than the other tests do, and so an environment of its own.
test-myosuite: .venv-myosuite/ready
	.venv-myosuite/bin/pytest tests/envs/test_foreign.py -k myosuite

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/base
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv-myosuite/ready:
	$(PYTHON) -m venv .venv-myosuite
	.venv-myosuite/bin/pip install --quiet myosuite psutil hypothesis pytest pytest-timeout
	.venv-myosuite/bin/pip install --quiet --no-deps --editable .
	touch $@
