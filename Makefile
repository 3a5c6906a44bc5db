PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-quick test-thorough test-image lint docs benchmark gpu-wheels gpu-check wheel

demo: $(VENV)/.installed
	$(BIN)/tiercel demo

# Tests with Ray go one at a time: each keeps two cores busy.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q workers service
	$(BIN)/pytest -m "not thorough and not ray" --numprocesses 2 --dist worksteal
	$(BIN)/pytest -m "not thorough and ray"

test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest -m "not thorough and not ray and not slow" --numprocesses 2 --dist worksteal

# The tests cannot reach the hub, so their tokenizers are fetched first. MLflow's server would hold pyarrow back.
test-thorough: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --constraint constraints.txt 'lm-eval[hf]' matplotlib
	for model in openai-community/gpt2 google-t5/t5-small HuggingFaceTB/SmolLM2-135M-Instruct; do \
		$(BIN)/hf download --quiet $$model --include '*.json' --exclude '*/*' || exit; \
	done
	[ -x .tools/mlflow/bin/mlflow ] \
		|| { $(BIN)/python -m venv --without-pip .tools/mlflow && $(BIN)/pip --python .tools/mlflow/bin/python install --quiet mlflow; }
	npm install --silent --no-save --prefix .tools axe-core azurite
	PATH="$$PATH:$(CURDIR)/.tools/bin:$(CURDIR)/.tools/node_modules/.bin" $(BIN)/pytest -m thorough

# Needs root, buildah and debootstrap, but no registry.
test-image:
	docker/check-cpu-image

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python docs/spec_tables.py

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

# These two use no virtual environment: the second runs on a borrowed machine, with that machine's own Python.
gpu-wheels:
	$(PYTHON) -m gpu_check.wheels

gpu-check:
	$(PYTHON) -m gpu_check $(PARTS) $(if $(MINUTES),--minutes $(MINUTES)) $(if $(OUT),--out "$(OUT)")

wheel: $(VENV)/.installed-dev
	$(BIN)/hatchling build --target wheel

# Debian's Python comes without ensurepip unless python3-venv is installed; an outside pip can stand in.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' \
		|| { echo "Tiercel needs Python 3.11 or 3.12; try: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 2; }
	$(PYTHON) -m venv $(VENV) \
		|| { $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip --python $(BIN)/python install pip; }

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@# Transformer Engine's Python source, which a test reads. Nothing imports it.
	for release in 2.9.0 2.11.0 2.17.0 2.21.0; do \
		$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/engine-source/$$release transformer-engine==$$release || exit; \
	done
	@touch $@ $(VENV)/.installed
