PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/pip" install --constraint constraints.txt
export PATH := $(BIN):$(PATH)

.PHONY: demo setup test lint

## Train MNIST on two workers. Compiles nothing and needs no root.
demo: .venv/.base
	"$(BIN)/torchrun" --standalone --nproc-per-node 2 use_cases/mnist/train.py

## Leave every engine, tracker and development tool in .venv.
setup: .venv/.full

test: lint
	"$(BIN)/pytest"

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

.venv/.base: setup.cfg constraints.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[mnist]"
	touch $@

.venv/.full: .venv/.base
	$(INSTALL) --editable ".[all,dev]"
	"$(BIN)/itw" install horovod
	touch $@
