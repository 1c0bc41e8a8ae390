.PHONY: packages

packages: .venv/installed .tools/samples/installed .tools/fleet/installed .tools/node/bin/node ## Install and upgrade packages with the real npm and uv
	$(BIN)/pytest -q -n 2 -m outside tests/packages
