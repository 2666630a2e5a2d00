PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint docs tutorials install-check oldest-check newest-check benchmark \
	gpu-wheels gpu-check

demo: .venv/has-package
	$(BIN)/python tutorials/demo.py

test: .venv/has-tools
	$(BIN)/python -m pytest -q -n 2

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/has-tools
	rm -rf docs/generated
	$(BIN)/sphinx-build -q -E -W --keep-going docs build/docs

tutorials: .venv/has-tools
	for script in tutorials/*.py; do echo "$$script"; MPLBACKEND=Agg $(BIN)/python -W error $$script || exit; done

benchmark: .venv/has-tools
	$(BIN)/python -m benchmarks.speed --device $(DEVICE)

install-check: .venv/has-tools
	$(BIN)/python tools/check_install.py readme

# These two create a new environment from $(PYTHON).
oldest-check newest-check: %-check:
	$(PYTHON) tools/check_install.py $*

# These two use $(PYTHON) itself, and the PyTorch that it has.
gpu-wheels gpu-check: gpu-%:
	$(PYTHON) tools/check_gpu.py $*

.venv/has-package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/has-tools: .venv/has-package
	$(INSTALL) ".[dev]"
	touch $@
