PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed
export PATH := $(BIN):$(PATH)

.PHONY: demo check docs test races lab lint install

demo: $(INSTALLED)
	"$(BIN)/python" -m tensorshare.demo

QUICK := tests/scheduling tests/datasets tests/test_package.py tests/simulation/test_recorded.py \
	tests/prediction/test_predictors.py tests/runtime/test_codec.py tests/api/test_input.py \
	tests/api/test_commands.py tests/api/test_planning.py

check: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/python" -m pytest -q -p no:nbval -n 2 --dist worksteal -m "not quiet" $(QUICK)

# Many tests mostly wait for their jobs, so it takes six workers to fill two cores.
# The quiet tests get cores of their own from tests/conftest.py, but a GPU cannot be divided like that.
test: $(INSTALLED)
	"$(BIN)/python" -m pytest --nbval-lax --nbval-current-env -m "not quiet" -n 6 --dist loadfile --no-loadscope-reorder
	"$(BIN)/python" -m pytest -p no:nbval -m "quiet and not gpu" -n logical --maxprocesses 2 --dist worksteal tests
	"$(BIN)/python" -m pytest -p no:nbval -m "quiet and gpu" tests

TESTS ?= tests
races: $(INSTALLED)
	$(CC) -O2 -shared -fPIC scripts/stalls.c -o "$(VENV)/stalls.so" -ldl
	LD_PRELOAD="$(abspath $(VENV))/stalls.so" "$(BIN)/python" -m pytest -p no:nbval -m "not quiet" -n 8 --dist loadfile \
		--no-loadscope-reorder $(TESTS)

lab: $(INSTALLED)
	"$(BIN)/jupyter" lab $(if $(filter 0,$(shell id -u)),--allow-root) --ServerApp.root_dir=. notebooks/01-quickstart.ipynb

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

docs: $(INSTALLED)
	"$(BIN)/mkdocs" build

install: $(INSTALLED)

$(INSTALLED): pyproject.toml scripts/install-sweeper
	$(PYTHON) -m venv "$(VENV)"
	sh scripts/install-torch "$(BIN)/python"
	"$(BIN)/python" -m pip install --quiet --editable '.[lab,dev]'
	sh scripts/install-sweeper "$(BIN)/python"
	touch "$@"
