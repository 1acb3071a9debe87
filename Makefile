PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, each of the tests' many processes would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow benchmark

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/python tutorials/demo.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

test-slow: .venv/installed
	$(BIN)/pytest -m slow

benchmark: .venv/installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks
