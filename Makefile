# `make demo`, `make test` and `make lint` each set up all they need in .venv.
PYTHON ?= python3
# The release that the project's own checks run on. Any from 2.11 on works: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
export ATOMATTN_ARCHS ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo native || echo none)

BIN := .venv/bin
# Outside an isolated environment the build folder stays valid, so only what has changed is compiled again.
define build
	@echo "Building with ATOMATTN_ARCHS=$$ATOMATTN_ARCHS. The first build of the kernels takes minutes."
	$(BIN)/pip install --quiet --no-build-isolation --editable '$(1)'
endef

.PHONY: demo test lint clean

demo: .venv/ready
	$(call build,.)
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(call build,.[examples])
	$(BIN)/pytest

lint: .venv/ready
	$(BIN)/pip install --quiet --group lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find cpp include -name '*.h' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror

clean:
	rm -rf .venv build dist

.venv/ready: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install '$(TORCH)' --group build --group test
	$(BIN)/pip install --no-deps --group headers
	touch $@
