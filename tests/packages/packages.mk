.PHONY: packages

packages: .venv/installed .tools/samples/installed .tools/node/bin/node ## Install and upgrade packages with the real npm and uv
	$(BIN)/pytest -q -m outside tests/packages
