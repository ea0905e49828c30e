PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-onnx test-torch lint bench clean

demo: $(VENV)/has-core
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/pytest -n auto

test-onnx: $(VENV)/has-test
	$(BIN)/python tests/onnx_cases.py

test-torch: $(VENV)/has-test
	$(BIN)/pip install --quiet -r tests/requirements-torch.txt
	$(BIN)/pytest tests/peers_torch.py

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-test
	$(BIN)/pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info
