# Every target sets up .venv the first time. The training targets take DATA=path and ARGS="--more flags".
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.ready

# DATA reaches the command through the environment, so the shell does not interpret its spaces and quotes.
export LIT_VISION_DATA := $(value DATA)
unexport DATA
FLAGS = $(if $(value DATA),--data.source "$$LIT_VISION_DATA") $(ARGS)
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
FIT = $(BIN)/python -m lit_vision fit --config

.PHONY: help setup demo train train-fast finetune finetune-swin finetune-vit tensorboard bench test test-slow test-families test-cluster docs lint format

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: $(READY) ## Create .venv and install everything

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
		{ echo "lit_vision needs Python 3.14; name it, as in: make demo PYTHON=path/to/python"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	@touch $@

demo: $(READY) ## Train a small ViT on generated shapes, in about a minute
	$(FIT) configs/demo.yaml $(FLAGS)

train: $(READY) ## Train the reference ViT on CIFAR-10
	$(FIT) configs/vit_cifar.yaml $(FLAGS)

train-fast: $(READY) ## Train the fast ViT on CIFAR-10
	$(FIT) configs/vit_cifar_fast.yaml $(FLAGS)

finetune: $(READY) ## Fine-tune on the photos in DATA, or on flowers, with the best general recipe
	$(FIT) configs/finetune.yaml $(FLAGS)

finetune-swin: $(READY) ## The same with a pretrained Swin
	$(FIT) configs/swin_flowers.yaml $(FLAGS)

finetune-vit: $(READY) ## The same with a pretrained ViT
	$(FIT) configs/vit_flowers.yaml $(FLAGS)

tensorboard: $(READY) ## Open all runs in TensorBoard
	$(BIN)/python -m tensorboard.main --logdir runs

bench: $(READY) ## Benchmark lit_vision against its baselines; ARGS=--quick for a short run
	$(BIN)/python scripts/bench.py $(FLAGS)

test: $(READY) ## Run the tests
	$(PYTEST) -m 'not slow and not families and not cluster' $(ARGS)

test-slow: $(READY) ## Run the tests with several processes or many runs
	$(PYTEST) -m slow $(ARGS)

test-families: $(READY) ## Test one model from each timm family; run it after upgrading timm
	$(PYTEST) -m families $(ARGS)

test-cluster: $(READY) ## Test on a local SLURM cluster and in network namespaces; needs root
	$(BIN)/python -m pytest -m cluster -rs $(ARGS)

docs: $(READY) ## Regenerate the settings reference and the diagrams in docs/
	$(BIN)/python scripts/generate_settings_reference.py
	$(BIN)/python scripts/draw_diagrams.py

lint: $(READY) ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY) ## Fix style
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
