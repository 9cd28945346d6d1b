PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench sandbox

demo: $(VENV)/.train
	$(BIN)/whyrl train quickstart --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(VENV)/.dev sandbox
	$(BIN)/pytest -n 2

# The sandbox's tests fail on Linux without these. They are installed where that takes no password.
sandbox:
	@[ "$$(uname)" != Linux ] || { command -v bwrap && command -v git; } >/dev/null || { \
	    [ "$$(id -u)" = 0 ] || sudo="sudo -n"; \
	    if command -v apt-get >/dev/null; then \
	        $$sudo apt-get update -qq && $$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq bubblewrap git; \
	    else $$sudo dnf install -y -q bubblewrap git; fi; } || \
	    echo "The sandbox's tests will fail until bubblewrap and git are installed: see docs/sandbox.md." >&2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py

# One stamp file an extra, so that each is installed once, and again when the requirements change.
$(VENV)/.train $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
