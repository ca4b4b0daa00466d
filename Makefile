PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
ENGINES ?= $(basename $(notdir $(wildcard tests/engines/setup/*.env)))

.PHONY: demo test test-engines lint

demo: $(VENV)/.ready
	$(BIN)/thinkcap run "Is 221 a prime number?" \
		--system "Think thoroughly in a <think> section before you answer. Then answer in two sentences." \
		--budget 48 --max-tokens 160 --temperature 0

test: $(VENV)/.ready
	$(BIN)/pytest

# Each engine is built once, into its own cached environment. One failure does not hide the others.
test-engines:
	@failed=; for engine in $(ENGINES); do tests/engines/run.sh $$engine || failed="$$failed $$engine"; done; \
		[ -z "$$failed" ] || { echo "failed:$$failed"; exit 1; }

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet "pip>=25.1"
	$(PIP) install --quiet --constraint constraints.txt --editable ".[transformers]" --group dev
	touch $@
