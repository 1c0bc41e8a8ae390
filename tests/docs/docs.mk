.PHONY: docs

docs: .venv/installed
	$(BIN)/python -m tests.docs.command_reference
