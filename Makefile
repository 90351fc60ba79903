# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SECONDS ?= 600

.PHONY: demo test test-core test-docker test-cluster test-install test-versions lint soak bench clean
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.installed
	$(BIN)/ringfeed demo

test: $(VENV)/.with-test
	$(BIN)/pytest --ignore tests/docker --ignore tests/cluster $(ARGS)

test-core: $(VENV)/.with-test-core
	$(BIN)/pytest tests/core $(ARGS)

test-docker: $(VENV)/.with-test-core
	$(BIN)/pytest tests/docker $(ARGS)

test-cluster: $(VENV)/.with-test $(VENV)/.with-ray
	$(BIN)/pytest -rs tests/cluster $(ARGS)

# A wheel, and an install from git, each run the demo outside the checkout.
test-install:
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; cd "$$work"; \
	$(PYTHON) -m venv wheel; wheel/bin/pip wheel --quiet --no-deps "$(CURDIR)"; \
	wheel/bin/pip install --quiet ringfeed-*.whl; wheel/bin/ringfeed demo; \
	$(PYTHON) -m venv git; git/bin/pip install --quiet "git+file://$(CURDIR)"; git/bin/ringfeed demo

# The core tests on newer Pythons, and on the oldest Python with the oldest dependencies that we declare.
test-versions:
	$(MAKE) test-core PYTHON=python3.12 VENV=.venv-3.12
	$(MAKE) test-core PYTHON=python3.13 VENV=.venv-3.13
	$(MAKE) test-core PYTHON=python3.11 VENV=.venv-oldest PINS="$(shell sed -n '/^dependencies/{s/.*\[//;s/[]",]//g;s/>=/==/g;p}' pyproject.toml)"

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: $(VENV)/.with-test-core
	$(BIN)/python tests/soak.py --seconds $(SECONDS) $(ARGS)

bench: $(VENV)/.with-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf .venv .venv-* build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]' $(PINS)
	@touch $@
