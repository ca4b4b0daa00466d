PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
PARALLEL ?= --numprocesses 2 --dist loadfile
OLDEST ?= .venv-oldest
ENGINES ?= $(basename $(notdir $(wildcard tests/engines/setup/*.env)))

.PHONY: demo test test-oldest test-clients test-engines lint

demo: $(VENV)/.ready
	$(BIN)/thinkcap run "Is 221 a prime number?" \
		--system "Think thoroughly in a <think> section before you answer. Then answer in two sentences." \
		--budget 48 --max-tokens 160 --temperature 0

test: $(VENV)/.ready
	$(BIN)/pytest $(PARALLEL)

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest $(PARALLEL)

# Each engine is built once, into its own cached environment. One failure does not hide the others.
test-engines:
	@failed=; for engine in $(ENGINES); do tests/engines/run.sh $$engine || failed="$$failed $$engine"; done; \
		[ -z "$$failed" ] || { echo "failed:$$failed"; exit 1; }

# Agent frameworks, in a cached environment of their own, through the gateway before a scripted model.
test-clients: $(VENV)/.ready
	bash tests/engines/setup/clients.sh
	$(BIN)/pytest tests/frameworks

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

# Each direct dependency is at its lower bound, except torch: old releases come only with gigabytes of CUDA.
# pip installs it, since pip's configuration can point at a CPU build. The test tools may then move nothing.
$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-deps --no-compile --constraint constraints.txt torch uv==0.13.15
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --editable ".[transformers]"
	$(OLDEST)/bin/uv pip freeze --quiet --python $(OLDEST) --exclude-editable >$(OLDEST)/pins.txt
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/pins.txt --group dev
	touch $@
