PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/pip" install --constraint constraints.txt
TWO_WORKERS := "$(BIN)/torchrun" --standalone --nproc-per-node 2
export PATH := $(BIN):$(PATH)

# The other torch releases that test-torch runs on, and the Python that each gets.
NEWEST_TORCH := 2.16
TORCH_RELEASES ?= 2.8 $(NEWEST_TORCH)
OTHER_PYTHON = $(if $(filter $(NEWEST_TORCH),$*),3.13,3.12)
TORCH_ENVS ?= $(CURDIR)/.venv-torch
OTHER_TORCHES := $(TORCH_RELEASES:%=$(TORCH_ENVS)/torch%)
CORE := --core tests/contract tests/checkpoints/test_resume.py tests/test_compat.py
CORE_LAYOUTS := tests/layouts/test_results.py tests/layouts/test_split_layers.py

.PHONY: demo setup setup-torch test test-quick test-torch lint docs containers bench

## Train MNIST on two workers. Compiles nothing and needs no root.
demo: .venv/.base
	$(TWO_WORKERS) use_cases/mnist/train.py

## Leave every engine, tracker and development tool in .venv.
setup: .venv/.full

## Leave an environment for each of TORCH_RELEASES in .venv-torch.
setup-torch: $(OTHER_TORCHES:%=%/.ready)

test: lint
	"$(BIN)/pytest" --numprocesses 3 --dist loadgroup

## Lint, types, the released interface, and the contract and resuming on two workers.
test-quick: lint
	"$(BIN)/pytest" $(CORE) tests/released tests/test_layout.py tests/test_docstrings.py

## The contract and resuming on other torch releases, and a run that moves between them all.
test-torch: setup setup-torch
	for env in $(OTHER_TORCHES); do \
		PATH="$$env/bin:$$PATH" "$$env/bin/pytest" $(CORE) $(CORE_LAYOUTS) || exit; \
	done
	OTHER_TORCHES="$(OTHER_TORCHES)" "$(BIN)/pytest" tests/checkpoints/check_torch_releases.py

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/shellcheck" --external-sources .ci/run containers/*.sh scripts/*.sh itw/cli/*.sh \
		use_cases/*/*.sh \
		$(filter-out slurm/site.sh,$(wildcard slurm/*.sh slurm/sites/*.sh))
	"$(BIN)/hadolint" containers/Dockerfile

## Build the manual and the reference into site/. Any warning fails it.
docs: setup
	"$(BIN)/mkdocs" build

## Build the Docker and Apptainer images, and train in each. See docs/containers.md.
containers: setup
	containers/build.sh
	"$(BIN)/pytest" tests/slurm/check_images.py

## The figures in docs/performance.md. Run it on an idle machine.
bench: setup
	$(TWO_WORKERS) benchmarks/speed.py
	$(TWO_WORKERS) benchmarks/host_time.py
	$(TWO_WORKERS) benchmarks/growth.py
	$(TWO_WORKERS) benchmarks/check_cost.py
	$(TWO_WORKERS) benchmarks/ema_cost.py
	"$(BIN)/python" benchmarks/sixteen_bits.py
	"$(BIN)/python" benchmarks/bitwise_cost.py
	"$(BIN)/python" benchmarks/start_up.py
	"$(BIN)/python" benchmarks/layouts.py
	"$(BIN)/python" benchmarks/many_workers.py
	"$(BIN)/python" benchmarks/liveness.py
	"$(BIN)/python" benchmarks/growth_by_size.py

.venv/.base: setup.cfg constraints.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[mnist]"
	touch $@

.venv/.full: .venv/.base
	$(INSTALL) --editable ".[all,dev]"
	"$(BIN)/itw" install horovod
	touch $@

# Unlike pip, uv finds or fetches another Python. PYENV_VERSION lets it see those of pyenv.
$(TORCH_ENVS)/uv/bin/uv:
	$(PYTHON) -m venv "$(TORCH_ENVS)/uv"
	"$(@D)/pip" install uv

$(TORCH_ENVS)/torch%/.ready: setup.cfg constraints.txt | $(TORCH_ENVS)/uv/bin/uv
	PYENV_VERSION=$(OTHER_PYTHON) "$|" venv --allow-existing --python $(OTHER_PYTHON) "$(@D)"
	"$(@D)/bin/python" containers/requirements.py setup.cfg accelerate,deepspeed,mnist,test \
		>"$(@D)/wanted.txt"
	grep -v ^torch== constraints.txt >"$(@D)/pinned.txt"
	DS_BUILD_OPS=0 "$|" pip install --quiet --python "$(@D)" "torch==$*.*" \
		--requirements "$(@D)/wanted.txt" --constraints "$(@D)/pinned.txt"
	touch $@
