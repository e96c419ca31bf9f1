PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed
export PATH := $(BIN):$(PATH)

.PHONY: demo test lab lint install

demo: $(INSTALLED)
	"$(BIN)/python" -m tensorshare.demo

test: $(INSTALLED)
	"$(BIN)/python" -m pytest --nbval-lax --nbval-current-env -m "not quiet" -n 4 --dist loadfile --no-loadscope-reorder
	"$(BIN)/python" -m pytest -m quiet tests

lab: $(INSTALLED)
	"$(BIN)/jupyter" lab $(if $(filter 0,$(shell id -u)),--allow-root) notebooks/01-quickstart.ipynb

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	sh scripts/install-torch "$(BIN)/python"
	"$(BIN)/python" -m pip install --quiet --editable '.[lab,dev]'
	touch "$@"
