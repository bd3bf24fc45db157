PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo reference test test-versions

demo: .venv/installed
	$(BIN)/accelerate launch examples/run_roli.py --model google/vit-base-patch16-224

reference: .venv/installed
	$(BIN)/python scripts/generate_reference.py

test: .venv/installed
	$(BIN)/pip check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# pip takes the newest torch and transformers and the oldest torchattacks that we support. These are the other ends.
test-versions:
	$(PYTHON) -m venv .venv-versions
	.venv-versions/bin/pip install --quiet --editable ".[dev]" transformers==5.17.0 torch==2.11.0
	.venv-versions/bin/pip install --quiet --no-deps --upgrade torchattacks
	.venv-versions/bin/pytest --numprocesses 2 --dist worksteal

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
