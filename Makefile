PYTHON ?= python3
# Set it to choose a build of PyTorch, such as TORCH="torch --index-url https://download.pytorch.org/whl/cpu".
TORCH ?= torch==2.13.0
BIN := .venv/bin
# pip would spend minutes compiling modules that are never imported. Python compiles the others once.
INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/python train.py experiment=masked_digits conditional=true trainer.samples=60
	$(BIN)/python train.py experiment=gaussian_digits conditional=true trainer.samples=60

test: .venv/.dev
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install --no-compile $(TORCH)
	touch $@

.venv/.base: .venv/.torch pyproject.toml
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.torch pyproject.toml
	$(INSTALL) --editable ".[dev]"
	touch $@
