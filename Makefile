PYTHON ?= python3
BIN := .venv/bin
# The pin comes first, so that no other package chooses a torch of its own.
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

# To use interpreters that have everything already, give these three on the command line. Nothing is then installed.
BENCH_PYTHON := $(BIN)/python
MYOSUITE_PYTHON := .venv-myosuite/bin/python
PEERS_PYTHON := .venv-peers/bin/python
unless-given = $(if $(filter file,$(origin $1)),$2)

# uv installs for another platform, and can choose the oldest versions. pip does neither.
UV := .venv-uv/bin/uv
TEST_TOOLS := hatchling hypothesis pytest pytest-timeout pytest-xdist
NEWEST_PYTHON := 3.15
# These have no wheels for that Python yet.
NOT_ON_NEWEST := ale_py,Box2D,cpprb,envpool,h5py,minari,onnxruntime,ray,supersuit,tensordict,tianshou,torchrl

.PHONY: demo docs test test-myosuite test-windows test-oldest test-newest bench bench-quick compare

demo: .venv/base
	$(BIN)/briskrl train ppo CartPole-v1 --steps 100_000

# Writes docs/reference from the code, and builds the site into build/site. A warning or a broken link is an error.
docs: .venv/docs
	$(BIN)/python scripts/write_reference.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# MyoSuite needs an older Gymnasium than the other tests do, and so an environment of its own.
test-myosuite: .venv-myosuite/ready
	.venv-myosuite/bin/pytest tests/envs/test_foreign.py -k myosuite

# These three take too long for `.ci/run`. `TESTS=...` gives pytest other arguments.
test-windows: .venv-windows/ready
	scripts/windows-python -m pytest $(or $(TESTS),@tests/platform.txt)

test-oldest: OPTIONS := --without onnx,onnxruntime,onnxscript
test-newest: OPTIONS := --without $(NOT_ON_NEWEST),minatar,minigrid
test-oldest test-newest: test-%: .venv-%/ready
	PYTHONDONTWRITEBYTECODE= .venv-$*/bin/python -m pytest $(OPTIONS) $(or $(TESTS),--numprocesses 2 --dist worksteal)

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

.venv/docs: .venv/base
	$(INSTALL) --editable ".[docs]"
	touch $@

.venv/dev: .venv/base
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv-myosuite/ready:
	$(PYTHON) -m venv .venv-myosuite
	.venv-myosuite/bin/pip install --quiet myosuite psutil hypothesis pytest pytest-timeout
	.venv-myosuite/bin/pip install --quiet --no-deps --editable .
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

# Needs Wine and micromamba. Unpacked on Linux, the Python has a lib/ that hides its Lib/. Wine 8 lacks functions
# that the module _wmi and later versions of safetensors ask for.
.venv-windows/ready: pyproject.toml constraints.txt | $(UV)
	rm -rf .venv-windows
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-windows/python --channel conda-forge --platform win-64 python=3.12
	rm -rf .venv-windows/python/lib .venv-windows/python/DLLs/_wmi.pyd
	$(UV) pip install --quiet --python .venv-uv --target .venv-windows/python/Lib/site-packages \
		--python-platform windows --python-version 3.12 --only-binary :all: --constraint constraints.txt \
		--requirement pyproject.toml $(addprefix --extra ,atari box2d export mujoco plot) \
		safetensors==0.4.2 hypothesis pytest pytest-timeout
	touch $@

# Each requirement of the package and of its users' extras is at its lower bound. The tools and peers fit around them.
# The extra `export` is left out, because it needs a later torch.
.venv-oldest/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --seed --python 3.11 .venv-oldest
	$(UV) pip compile --quiet --python .venv-oldest --resolution lowest-direct --no-deps pyproject.toml \
		$(addprefix --extra ,atari box2d mujoco multiagent offline plot ray) --output-file .venv-oldest/bounds.txt
	$(UV) pip install --quiet --python .venv-oldest --constraint .venv-oldest/bounds.txt --editable ".[bench,offline,ray]" \
		$(TEST_TOOLS) supersuit
	touch $@

# Needs micromamba. Every library is at its latest version, torch too.
.venv-newest/ready: pyproject.toml | $(UV)
	rm -rf .venv-newest
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-newest --channel conda-forge python=$(NEWEST_PYTHON) pip
	$(UV) pip install --quiet --python .venv-newest/bin/python --editable ".[mujoco,multiagent,plot]" $(TEST_TOOLS) \
		gym==0.26.2 onnx onnxscript opencv-python-headless stable-baselines3
	touch $@

# RLtools, SBX and rejax hold Gymnasium at an older version. gymnax goes in without its own pins.
.venv-peers/ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt torch
	.venv-peers/bin/pip install --quiet sbx-rl "rltools[mkl]" rejax psutil box2d pygame-ce
	.venv-peers/bin/pip install --quiet --no-deps gymnax==0.0.9
	touch $@
