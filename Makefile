PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long test-hub test-mpi test-onnx test-emulated test-install test-torch lint bench clean

demo: $(VENV)/has-core
	$(BIN)/python examples/demo.py

# The tests fill the cores, so BLAS's own threads would only spin.
test test-long test-hub test-onnx test-emulated test-torch: export OPENBLAS_NUM_THREADS = 1

# `worksteal` keeps neighbouring tests in one process, where they share fixtures and compiled kernels.
test: $(VENV)/has-test
	$(BIN)/pytest -n auto --dist worksteal -m "not (long or hub or mpi)"

test-long: $(VENV)/has-test
	$(BIN)/pytest -n auto --dist worksteal -m "long and not (hub or mpi)"

test-hub: $(VENV)/has-test
	$(BIN)/pytest -n auto -m hub

test-mpi: $(VENV)/has-test
	$(BIN)/pytest -m mpi

# Installs what is committed.
test-install:
	PYTHON=$(PYTHON) tests/installed.sh

test-onnx: $(VENV)/has-test
	$(BIN)/python tests/onnx_cases.py
	$(BIN)/pytest -n auto tests/onnx_opsets.py

# Needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
test-emulated: $(VENV)/has-test
	$(BIN)/pytest -n auto tests/emulated.py

# transformers needs an older tokenizers than the other tests, so it has an environment of its own.
# The tests fill the cores, and one thread keeps PyTorch's results the same from run to run.
test-torch: $(VENV)-torch/has-all $(VENV)-llama-cpp
	OMP_NUM_THREADS=1 LLAMA_CPP_BIN=$(abspath $(VENV))-llama-cpp/bin $(VENV)-torch/bin/pytest -n auto tests/peers_*.py

$(VENV)-torch/has-all: pyproject.toml tests/requirements-torch.txt
	$(PYTHON) -m venv $(VENV)-torch
	$(VENV)-torch/bin/pip install --quiet --editable '.[all,torch]' -r tests/requirements-torch.txt
	touch $@

# llama.cpp runs our GGUF exports. Without micromamba those tests skip, unless CI is set.
$(VENV)-llama-cpp:
	! command -v micromamba || micromamba create --quiet --yes --prefix $(abspath $@) -c conda-forge 'llama.cpp=9222=cpu*'

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# llama.cpp is built from source, for this CPU. IK_LLAMA_BENCH may name the llama-bench of ik_llama.cpp, and
# LLAMA_CPP_BIN the folder of llama.cpp's own programs.
bench: $(VENV)/has-test $(VENV)-torch/has-all
	$(BIN)/pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/four_bits.py
	$(if $(LLAMA_CPP_BIN),$(BIN)/python benchmarks/bits.py --llama-cpp "$(LLAMA_CPP_BIN)")
	$(BIN)/python benchmarks/widths.py $(if $(IK_LLAMA_BENCH),--ik-llama "$(dir $(IK_LLAMA_BENCH))")
	$(BIN)/python benchmarks/start.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/collectives.py
	$(BIN)/python benchmarks/expert_ranks.py
	$(BIN)/python benchmarks/cliffs.py
	$(BIN)/python benchmarks/drafts.py
	$(BIN)/python benchmarks/speech.py
	$(BIN)/python benchmarks/shipping.py
	$(BIN)/python benchmarks/long_contexts.py $(if $(IK_LLAMA_BENCH),--ik-llama-bench "$(IK_LLAMA_BENCH)")
	$(BIN)/python benchmarks/same_files.py $(if $(IK_LLAMA_BENCH),--ik-llama-bench "$(IK_LLAMA_BENCH)")

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

clean:
	rm -rf $(VENV) $(VENV)-* build dist *.egg-info
