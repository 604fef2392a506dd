PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 10

.PHONY: install test test-slow cuda demo

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

cuda: install
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'There is no CUDA device.')"
	$(PYTEST) -m "cuda and not slow"
	$(BIN)/python -m benchmarks.input_speed --device cuda --images 16
	$(BIN)/python -m benchmarks.epoch_speed --device cuda
	$(BIN)/python -m benchmarks.library_speed --device cuda

DEMO := runs/demo
TRAIN := $(BIN)/python -m monai.bundle run --config_file bundles/fundus_resnet_fas/configs/train.json --overwrite true

demo: install
	$(TRAIN) --method plain --output_dir $(DEMO)/plain
	$(TRAIN) --method fas --output_dir $(DEMO)/fas
	$(BIN)/fas-monai compare $(DEMO)/plain $(DEMO)/fas --out $(DEMO)/comparison
