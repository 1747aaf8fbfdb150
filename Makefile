PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-slow lint gpu-check

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/deca-ds train --model EleutherAI/pythia-14m --data examples/demo/train.csv \
		--eval-data examples/demo/test.csv --clients 4 --dirichlet 1 --output runs/demo --overwrite

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: .venv/installed
	$(BIN)/pytest -q -m slow

gpu-check: .venv/installed
	$(BIN)/pytest -q -n 4 tests/gpu
	$(BIN)/python -m benchmarks.speed --workloads short long --rounds 1 --blocks 2 --processes 1 \
		--contenders deca deca-adapters lora-b badam-b --results runs/gpu-check.jsonl

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
