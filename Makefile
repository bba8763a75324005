PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test-tools test test-slow test-install test-drivers-quick test-drivers sweep-drivers conformance onnx-table fuzz api lint clean

setup: $(READY)

# PyTorch comes first and pinned, so that nothing else pulls in another build of it.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]' transformers
	$(BIN)/pip install --quiet --no-deps torchao==0.18.0
	$(BIN)/pumice driver install
	touch $@

demo: $(READY)
	$(BIN)/pumice demo $(PHOTO)

test-tools:
	.ci/test-tools

test: $(READY) test-tools
	$(BIN)/pytest -n 2

test-slow: $(READY) test-tools
	$(BIN)/pytest -n 2 -m slow

# PYTHONS="python3.11 python3.12" tries several.
test-install: test-tools
	tests/install.sh $(or $(PYTHONS),$(PYTHON))

# These use Mesa's compilers for other makers' GPUs, which they fetch the first time.
test-drivers-quick: $(READY) test-tools
	$(BIN)/pytest -n 2 tests/drivers

test-drivers: $(READY) test-tools
	$(BIN)/pytest -n 2 tests/drivers -m "slow or not slow"
	$(MAKE) sweep-drivers

# SWEEP="--gpus dg2 'auto_*'" chooses what to compile, and SWEEP=--help lists the options.
sweep-drivers: $(READY) test-tools
	PYTHONPATH=tests $(BIN)/python -m drivers.sweep $(SWEEP)

conformance: $(READY)
	rm -f build/conformance.jsonl
	$(BIN)/python -m tests.conformance.sweep --workers 2

# Runs all of ONNX's node tests, and rewrites docs/onnx_operators.md.
onnx-table: $(READY)
	mkdir -p build && rm -f build/onnx.jsonl
	PUMICE_DEVICE=llvmpipe $(BIN)/python -m tests.onnx_models.node_tests --workers 2 --output build/onnx.jsonl
	$(BIN)/python -m tests.onnx_models.table build/onnx.jsonl lavapipe

fuzz: $(READY)
	$(BIN)/pytest -n 2 -m slow tests/fuzz tests/graphs tests/aot/test_c_fuzz.py

# Rewrites the generated files: the API's pin and reference, and the C runtime's tables.
api: $(READY)
	$(BIN)/python tests/test_public_api.py
	$(BIN)/python -m pumice.aot.c_device_tables

# mypy and import-linter don't follow the package-dir mapping, so they check a linked view of the installed layout.
lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	rm -rf build/typed && mkdir -p build/typed/pumice
	ln -sr dsl/* runtime apps build/typed/pumice/
	MYPYPATH=build/typed $(BIN)/mypy --strict -p pumice
	PYTHONPATH=build/typed $(BIN)/lint-imports

clean:
	rm -rf .venv build dist out *.egg-info .hypothesis .*_cache
