PYTHON ?= python3
BIN := .venv/bin
# The pin comes first, so that no other package chooses a torch of its own.
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

# To use interpreters that have everything already, give these three on the command line. Nothing is then installed.
BENCH_PYTHON := $(BIN)/python
MYOSUITE_PYTHON := .venv-myosuite/bin/python
PEERS_PYTHON := .venv-peers/bin/python
unless-given = $(if $(filter file,$(origin $1)),$2)

.PHONY: demo test test-myosuite bench bench-quick compare

demo: .venv/base
	$(BIN)/briskrl train ppo CartPole-v1 --steps 100_000

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# MyoSuite needs an older Gymnasium than the other tests do, and so an environment of its own.
test-myosuite: .venv-myosuite/ready
	.venv-myosuite/bin/pytest tests/envs/test_foreign.py -k myosuite

# Where MyoSuite or the fastest peers cannot be installed, their cells say so and the rest go on.
bench bench-quick: $(call unless-given,BENCH_PYTHON,.venv/bench)
	-$(call unless-given,MYOSUITE_PYTHON,$(MAKE) .venv-myosuite/ready)
	-$(call unless-given,PEERS_PYTHON,$(MAKE) .venv-peers/ready)
	$(BENCH_PYTHON) -m benchmarks --myosuite-python $(MYOSUITE_PYTHON) --peers-python $(PEERS_PYTHON) \
		$(if $(filter bench-quick,$@),--quick) $(ONLY)

compare: $(call unless-given,BENCH_PYTHON,.venv/base)
	$(BENCH_PYTHON) -m benchmarks.compare $(or $(BASE),HEAD) $(NEW) $(if $(ONLY),--only $(ONLY))

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/bench: .venv/base
	$(INSTALL) --editable ".[bench]"
	touch $@

.venv/dev: .venv/base
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv-myosuite/ready:
	$(PYTHON) -m venv .venv-myosuite
	.venv-myosuite/bin/pip install --quiet myosuite psutil hypothesis pytest pytest-timeout
	.venv-myosuite/bin/pip install --quiet --no-deps --editable .
	touch $@

# RLtools, SBX and rejax hold Gymnasium at an older version. gymnax goes in without its own pins.
.venv-peers/ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt torch
	.venv-peers/bin/pip install --quiet sbx-rl "rltools[mkl]" rejax psutil
	.venv-peers/bin/pip install --quiet --no-deps gymnax==0.0.9
	touch $@
