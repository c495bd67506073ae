VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTHON_VERSION := $(shell cat .python-version)
# The default is the first that runs: an existing environment's, the version in .python-version, python3.
ifndef PYTHON
PYTHON := $(shell for python in $(BIN)/python python$(PYTHON_VERSION) python3; do \
  $$python -c '' 2> /dev/null && break; done; echo $$python)
endif
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
LWRDG := $(BIN)/lwrdg

RESULTS := $(patsubst %/scores.csv,%,$(wildcard results/*/scores.csv results/checks/*/scores.csv))
CHECKS := $(patsubst configs/check-%.yaml,%,$(wildcard configs/check-*.yaml))
DATASETS ?=
BENCHMARKS ?= overview release engine search scaling commands runner reading evaluate split_scaling saved_model estimates reporting field paper memory cluster

.PHONY: demo test test-all coverage lint lock check-python reproduce curves field checks tables verify-tables verify-scores bench

demo: $(VENV)/installed
	$(LWRDG) run --config demo.yaml

test: $(VENV)/installed
	$(BIN)/pytest -n auto

# Adds the costly references, hundreds of equivalence cases, 50 kills, other CPUs, boosting libraries and fresh installs.
test-all: $(VENV)/installed
	$(PIP_INSTALL) --editable ".[boosting]"
	$(BIN)/pytest -n auto -m ""

coverage: $(VENV)/installed
	$(BIN)/pytest -n auto --cov --cov-report term

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Computes all 396 cells into runs/, going on from where it stopped.
reproduce: $(VENV)/installed
	$(LWRDG) run --config paper.yaml
	$(LWRDG) report runs/paper --against results/paper

curves: $(VENV)/installed
	$(LWRDG) run --config curves.yaml --datasets '$(DATASETS)'
	$(LWRDG) report runs/curves --against results/curves --tolerance 0.001

field: $(VENV)/installed
	$(LWRDG) run --config field.yaml --datasets '$(DATASETS)'
	$(LWRDG) report runs/field --against results/field

checks: $(VENV)/installed
	for check in $(CHECKS); do $(LWRDG) run --config check-$$check.yaml || exit; done

# Every format and plot, from the committed scores alone. Git ignores those that no page shows.
tables: $(VENV)/installed
	for directory in $(RESULTS); do $(LWRDG) report $$directory > /dev/null || exit; done

# Fails if the committed tables are not what the committed scores give.
verify-tables: $(VENV)/installed
	rm -rf runs/tables
	for directory in $(RESULTS); do \
	  copy=runs/tables/$$directory; mkdir -p $$copy; \
	  for file in scores.csv folds.csv curves.csv manifest.json; do \
	    [ ! -f $$directory/$$file ] || cp $$directory/$$file $$copy; \
	  done; \
	  $(LWRDG) report $$copy > /dev/null || exit; \
	  others=$$([ $$directory = results/paper ] || echo '-x *.tex -x *.csv'); \
	  (set -f; diff -r -x plots -x report.html $$others $$directory $$copy) || exit; \
	done

# Fails if small datasets, computed from nothing, drift from the committed scores.
verify-scores: $(VENV)/installed
	$(LWRDG) run --config paper.yaml --datasets andro,edm,enb,scpf,sf1,slump --fresh \
	  --store runs/verify/store --out runs/verify/paper > /dev/null
	$(LWRDG) report runs/verify/paper --against results/paper --tolerance 0.003 > runs/verify/report.txt; \
	  status=$$?; tail -n 1 runs/verify/report.txt; exit $$status

bench: $(VENV)/installed
	for benchmark in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$benchmark || exit; done

# Pins the latest releases that satisfy each other's requirements, for every platform.
lock: $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --upgrade --quiet --no-annotate \
	  --python-version $(PYTHON_VERSION) --custom-compile-command 'make lock' --output-file requirements.lock

$(VENV)/installed: pyproject.toml requirements.lock | $(VENV)/pyvenv.cfg
	$(PIP_INSTALL) --editable . --group dev
	touch $@

$(VENV)/pyvenv.cfg: | check-python
	$(PYTHON) -m venv $(VENV)

# Prints why $(PYTHON) cannot set up $(VENV), or nothing. The syntax must be valid in old interpreters too.
define PYTHON_CHECK
import glob, os, shutil, sys, sysconfig;
version = "%d.%d" % sys.version_info[:2];
required = tuple(map(int, "$(PYTHON_VERSION)".split(".")));
existing = [path.split(os.sep)[-2][6:] for path in glob.glob("$(VENV)/lib/python*/site-packages")];
compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "").split()[:1];
print(
"$(VENV) has Python %s: delete that directory, or set VENV= to another" % existing[0]
if existing and (version not in existing or "$(PYTHON)" == "$(BIN)/python" and sys.version_info[:2] < required) else
"$(PYTHON) is Python %s: install Python $(PYTHON_VERSION) or later, or select it with PYTHON=" % version
if sys.version_info[:2] < required else
"Python %s has to compile clevercsv: install a C compiler (%s), or Python $(PYTHON_VERSION)" % (version, compiler[0])
if sys.version_info[:2] > required and compiler and not shutil.which(compiler[0])
and not os.path.exists("$(VENV)/installed") else "")
endef
PYTHON_ERROR = $(shell $(PYTHON) -c '$(strip $(PYTHON_CHECK))' 2> /dev/null \
  || echo '$(PYTHON) does not run: install Python $(PYTHON_VERSION) or later, or select it with PYTHON=')

check-python:
	@$(if $(PYTHON_ERROR),$(error $(PYTHON_ERROR)),true)
