PYTHON ?= python3
BIN := .venv/bin
QUICK := books infinity safety study/config study/planning methods/test_saco.py prompts/test_readers.py
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: all test pytest quick lint types style

all: .venv/installed
	$(BIN)/snakemake --cores all
	@if [ ! -f results/report.html ] || [ -n "$$(find results/tables results/figures -newer results/report.html)" ]; \
	then $(BIN)/snakemake --report results/report.html 2> .snakemake/report.log || { cat .snakemake/report.log; exit 1; }; fi

test: style
	$(MAKE) --no-print-directory --jobs 2 types pytest

# Every run of the workflow imports the package, and PYTHONDONTWRITEBYTECODE may be set.
pytest: .venv/installed-test
	$(BIN)/python -m compileall -q saco
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

quick: style
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 $(QUICK:%=tests/%)

lint: style types

types: .venv/installed-test
	$(BIN)/mypy

style: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/snakefmt --check Snakefile rules

.venv/installed: envs/requirements.txt pyproject.toml
	$(PYTHON) -c "import sys; sys.exit('SaCo needs Python 3.11 or later.' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint envs/requirements.txt --editable .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install --quiet --constraint envs/requirements.txt --editable ".[test]"
	touch $@
