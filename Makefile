PYTHON ?= python3
BIN := .venv/bin

.PHONY: help demo test coverage lint bench
.DEFAULT_GOAL := help

# A target is listed with the text after the two hash signs on its line.
help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s%s\n", $$1, $$2 }' $(MAKEFILE_LIST)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/installed ## Show the gateway at work, with a throwaway CA
	$(BIN)/mtlsgw demo

test: .venv/installed ## Run the tests that need nothing from outside
	$(BIN)/pytest -q -n auto

coverage: .venv/installed ## Run the same tests, and report the branch coverage
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -q -n auto
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: .venv/installed ## Check style, formatting, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.tools/peer/installed:
	npm install --silent --no-package-lock --prefix .tools/peer mcp-proxy@6.11
	touch $@

# Also needs nginx (Debian: nginx-light).
bench: .venv/installed .tools/peer/installed ## Measure speed beside nginx with mcp-proxy
	$(BIN)/python -m benchmarks.compare

include $(sort $(wildcard tests/*/*.mk))
