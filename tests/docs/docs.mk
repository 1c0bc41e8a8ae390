.PHONY: docs

docs: .venv/installed ## Generate the command reference from --help
	$(BIN)/python -m tests.docs.command_reference
