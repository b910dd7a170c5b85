PYTHON ?= python3
BIN := .venv/bin
# The tests often wait, so two cores carry four workers. Each one more adds an API server.
WORKERS ?= 4

.PHONY: dry-run test lint image-test test-vm test-imex packages simulate soak bench mutants picture lock

dry-run: .venv/.runtime
	$(BIN)/imexd dry-run $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "not image and not vm" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-logo

image-test: .venv/.dev
	$(BIN)/pytest -m image $(ARGS)

test-vm: .venv/.dev
	$(BIN)/pytest tests/vm -m vm $(ARGS)

test-imex: .venv/.dev
	$(BIN)/python -m tests.imex "$(IMEX)" $(ARGS)

packages: .venv/.dev
	$(BIN)/python manifests/packages/build.py $(ARGS)

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks.bench $(ARGS)

mutants: .venv/.dev
	$(BIN)/python -m benchmarks.mutants $(ARGS)

picture: .venv/.dev
	$(BIN)/python docs/picture.py

lock:
	uv pip compile pyproject.toml --extra cuda --universal --python-version 3.11 --generate-hashes \
		--no-header --no-annotate --quiet -o requirements.lock

.venv/.runtime: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("imexd needs Python 3.11 or later. Fix: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
