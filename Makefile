# `make demo`, `make test`, `make lint` and `make wheel` each set up all they need in .venv.
PYTHON ?= python3
# The release that the project's own checks run on. Any from 2.11 on works: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
VLLM ?= 0.26.0
DIST ?= dist
demo test test-vllm: export ATOMATTN_ARCHS ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo native || echo none)

BIN := .venv/bin
# Outside an isolated environment the build folder stays valid, so only what has changed is compiled again.
# There pip does not ask the backend for the compiler that it may need.
define build
	@echo "Building with ATOMATTN_ARCHS=$$ATOMATTN_ARCHS. The first build of the kernels takes minutes."
	PYTHONPATH=cpp $(BIN)/python -c 'import build_backend as b; print(*b.compiler_requirements())' | xargs -r $(BIN)/pip install --quiet
	$(BIN)/pip install --quiet --no-build-isolation --editable '$(1)'
endef

.PHONY: demo test test-vllm lint wheel clean

demo: .venv/ready
	$(call build,.)
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(call build,.[examples])
	$(BIN)/pytest

# The tests need only vLLM's Python classes. Its dependencies would replace torch, so it goes into a folder of its own.
test-vllm: .venv/ready build/vllm-$(VLLM)
	$(call build,.[examples])
	$(BIN)/pip install --quiet --group vllm-imports
	PYTHONPATH=build/vllm-$(VLLM) $(BIN)/pytest tests/test_vllm.py

build/vllm-$(VLLM): | .venv/created
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ vllm==$(VLLM)

lint: .venv/ready
	$(BIN)/pip install --quiet --group lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find cpp examples include -name '*.h' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror

# auditwheel turns the plain linux wheel into a manylinux one, and looks for patchelf on PATH.
wheel: .venv/created
	$(BIN)/pip install --quiet --group wheel
	rm -f $(DIST)/*-linux_*.whl
	$(BIN)/python -m build --sdist --wheel --outdir $(DIST) $(BUILD_FLAGS)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/auditwheel repair --wheel-dir $(DIST) $(DIST)/*-linux_*.whl
	rm $(DIST)/*-linux_*.whl

clean:
	rm -rf .venv build dist

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

.venv/ready: .venv/created pyproject.toml Makefile
	$(BIN)/pip install '$(TORCH)' --group build --group test
	$(BIN)/pip install --no-deps --group headers
	touch $@
