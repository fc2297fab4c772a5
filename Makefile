PYTHON ?= python3
BIN := .venv/bin
# Holds the newest torch and no tune, to test --python and current PyTorch.
STOCK := .venv-stock
USUAL := not slow and not qemu
PARALLEL := --numprocesses $(shell env -u OMP_NUM_THREADS nproc) --maxprocesses 8 --dist worksteal

.PHONY: run install-tests test test-all test-quick test-slow test-numa lint

run: .venv/.run
	$(BIN)/tune --target infer --workload mobilenet_v3_large --study first-run --timeout 100s
	@printf '\nThat was a short study. Next, tune the training of ResNet-50 in full:\n  $(BIN)/tune --target train --trials 50\n'

install-tests: .venv/.test $(STOCK)/.ready

test: .venv/.test
# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the package again.
	$(BIN)/python -m compileall -q tuner
	$(BIN)/pytest $(PARALLEL) -m '$(USUAL) and not thorough and not two_cpus'
	$(BIN)/pytest -m '$(USUAL) and not thorough and two_cpus'

test-all: export TUNE_TEST_STOCK_PYTHON = $(abspath $(STOCK))/bin/python
test-all: test install-tests
	$(BIN)/pytest $(PARALLEL) -m '$(USUAL) and thorough and not two_cpus'
	$(STOCK)/bin/python -m pytest $(PARALLEL) -m '$(USUAL) and not two_cpus' tests/worker
	$(BIN)/pytest -m '$(USUAL) and thorough and two_cpus'
	$(STOCK)/bin/python -m pytest -m '$(USUAL) and two_cpus' tests/worker

test-quick: .venv/.test
	$(BIN)/pytest $(PARALLEL) -m 'quick and not slow and not two_cpus'

test-slow: .venv/.test
	$(BIN)/pytest -m slow

test-numa: .venv/.test
	$(BIN)/pytest -m qemu

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tune needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[ipex]'
# OpenVINO has no wheel for some systems, such as Arm with glibc 2.34. [ipex] is repeated to keep torch at its version.
	$(BIN)/pip install --quiet --only-binary openvino --editable '.[ipex,openvino]' \
		|| echo 'OpenVINO could not be installed here, so tune runs without that backend.'
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[ipex,openvino,onnxruntime,hf,mlflow,postgres,cluster,dev]'
	touch $@ .venv/.run

$(STOCK)/.ready: Makefile
	$(PYTHON) -m venv $(STOCK)
	$(STOCK)/bin/pip install --quiet --upgrade torch pytest pytest-xdist gunicorn nncf openvino onnx onnxruntime onnxscript peft transformers
	touch $@
