PYTHON ?= python3
DEVICE ?= cuda:0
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

# It uses the Python that you name, as it is: a GPU node has its own PyTorch, and often no network.
cuda:
	$(PYTHON) -m benchmarks.cuda --device $(DEVICE)

DEMO := runs/demo
TRAIN := $(BIN)/python -m monai.bundle run --config_file bundles/fundus_resnet_fas/configs/train.json --overwrite true

demo: install
	$(TRAIN) --method plain --output_dir $(DEMO)/plain
	$(TRAIN) --method fas --output_dir $(DEMO)/fas
	$(BIN)/fas-monai compare $(DEMO)/plain $(DEMO)/fas --out $(DEMO)/comparison
