# Each target sets up .venv first. PYTHON names the interpreter for it (3.15 or newer).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
IS_NEW := import sys; sys.exit(sys.version_info < (3, 15))

.PHONY: install demo stydiff-demo test test-slurm test-trained lint wheel-check full-size faults
.PHONY: bench bench-data bench-quality bench-waits bench-traffic gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@test -x $(BIN)/python || { $(PYTHON) -c '$(IS_NEW)' && $(PYTHON) -m venv $(VENV); } || \
		{ echo 'Python 3.15 is needed, with its venv module. Name it: make PYTHON=python3.15'; exit 1; }
	@$(BIN)/python -c '$(IS_NEW)' || { echo '$(VENV) has an older Python than 3.15. Delete it.'; exit 1; }
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo stydiff-demo: $(INSTALLED)
	$(BIN)/scadapter run $@ $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slurm: $(INSTALLED)
	$(BIN)/pytest -m slurm $(ARGS)

test-trained: demo stydiff-demo
	$(BIN)/pytest -m trained $(ARGS)

full-size: $(INSTALLED)
	$(BIN)/pytest -m full_size $(ARGS)

faults: $(INSTALLED)
	$(BIN)/pytest -m faults -s $(ARGS)

bench-data: $(INSTALLED)
	$(BIN)/python -m benchmarks.data_scale $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-quality bench-waits bench-traffic: bench-%: $(INSTALLED)
	$(BIN)/python -m benchmarks.$* $(ARGS)

gpu-check: $(INSTALLED)
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.speed sd15 --eager

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks
	$(BIN)/lint-imports

wheel-check: $(INSTALLED)
	bash .ci/wheel-check $(abspath $(BIN))/python
