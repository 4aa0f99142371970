PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: serve fleet test lint install

# Further flags go in ARGS: make serve ARGS="--port 9000"
serve: .venv/installed
	exec $(BIN)/trunkline serve $(MODEL) $(ARGS)

fleet: .venv/installed
	$(BIN)/python scripts/fetch_programs.py redis-server
	exec $(BIN)/trunkline fleet $(MODEL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/python scripts/fetch_programs.py redis-server chromium
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.* csrc/*/*/*) | $(BIN)/pip
	$(BIN)/pip install '$(TORCH)' --editable .
	touch $@

.venv/installed-dev: pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.* csrc/*/*/*) | $(BIN)/pip
	$(BIN)/pip install '$(TORCH)' --editable '.[dev]'
	touch $@ .venv/installed
