PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip
SITE_PACKAGES = $$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')
PACKAGES := client client/gateway client/harness contract corpus encoder encoder/architectures evaluation export serving training workflows

.PHONY: demo test test-container test-integrations lint install benchmark benchmark-clients benchmark-training gpu ablation reference lock

demo: install
	$(BIN)/isotrope demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# Several GB of downloads, with python3.10 and python3.12 on the path.
test-container: install
	$(BIN)/pytest -m container

test-integrations: install .venv-integrations/locked
	$(BIN)/pytest -m integration

.venv-integrations/locked: tests/integrations/requirements.txt
	$(PYTHON) -m venv .venv-integrations
	.venv-integrations/bin/python -m pip install -r $<
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$$(echo build/__editable__.*) $(BIN)/mypy
	$(BIN)/lint-imports

install: build/installed $(BIN)/perf_analyzer

.venv/locked: requirements.lock
	$(PYTHON) -m venv .venv
	$(PIP) install -r requirements.lock
	@# Tests read KServe's schema from its SDK, whose dependencies clash with tritonclient's.
	$(PIP) install --no-deps --upgrade --target .venv/kserve-sdk kserve==0.21.0
	@# Serving uses tokenizers 1.x beside the 0.x that transformers requires.
	$(PIP) install --no-deps --upgrade --target $(SITE_PACKAGES)/tokenizers_v1 tokenizers==1.0.1
	touch $@

$(BIN)/perf_analyzer: .venv/locked benchmarks/get_perf_analyzer.sh
	benchmarks/get_perf_analyzer.sh $(BIN)/python

# A strict editable install links each file, so it is redone when a folder gains or loses one.
build/installed: .venv/locked pyproject.toml $(PACKAGES)
	rm -rf build
	$(PIP) install -q --no-deps --no-build-isolation --config-settings editable_mode=strict -e .
	touch $@

# The peer's OpenVINO backend caps transformers and openvino, so it has an environment of its own.
# It also asks for torchvision, which text models do not use and a CPU-only torch cannot import.
.venv-peer/locked: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install -r $<
	.venv-peer/bin/python -m pip uninstall -y torchvision
	touch $@

.venv-infinity/locked: benchmarks/infinity-requirements.txt
	$(PYTHON) -m venv .venv-infinity
	.venv-infinity/bin/python -m pip install -r $<
	@# This build of ONNX Runtime has the same import name, so it is kept apart.
	.venv-infinity/bin/python -m pip install --no-deps --upgrade --target .venv-infinity/openvino onnxruntime-openvino==1.24.1
	touch $@

WORDNET ?= /usr/share/wordnet
PEER := --peer-python .venv-peer/bin/python
benchmark: install .venv-peer/locked .venv-infinity/locked
	$(BIN)/python benchmarks/embedding.py $(PEER) $(WORDNET)
	$(BIN)/python benchmarks/infinity.py --peer-python .venv-infinity/bin/python $(WORDNET)
	$(BIN)/python benchmarks/backends.py $(WORDNET)
	$(BIN)/python benchmarks/start_up.py

benchmark-training: install .venv-peer/locked
	$(BIN)/python benchmarks/training_speed.py $(PEER)
	$(BIN)/python benchmarks/training_quality.py $(PEER)
	$(BIN)/python benchmarks/training_quality.py $(PEER) --wordnet $(WORDNET)
	$(BIN)/python benchmarks/scale.py

benchmark-clients: install
	$(BIN)/python benchmarks/host_path.py $(WORDNET)
	$(BIN)/python benchmarks/clients.py $(WORDNET) --perf-analyzer $(BIN)/perf_analyzer
	$(BIN)/python benchmarks/overload.py $(WORDNET)

gpu: install .venv-peer/locked
	$(BIN)/python benchmarks/gpu.py $(PEER) $(FLAGS)

ablation: install
	$(BIN)/python benchmarks/ablation.py

reference: install
	rm -rf model_repository/embed
	$(BIN)/isotrope export sentence-transformers/all-MiniLM-L6-v2 --out model_repository

# Pins what .venv holds. Upgrade there first: .venv/bin/pip install -U --group dev ".[all]"
lock:
	$(PIP) freeze --all --exclude isotrope --exclude pip | sed 's/+cpu$$//' > requirements.lock
