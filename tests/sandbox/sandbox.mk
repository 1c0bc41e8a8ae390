.PHONY: samples

# The samples fetch their servers with npx and uvx, inside the sandbox, as they would for a user.
samples: .venv/installed .tools/samples/installed .tools/node/bin/node ## Run the sample configurations with the real servers
	(command -v chromium && command -v git) >/dev/null || (apt-get update && apt-get install -y chromium git)
	$(BIN)/pytest -q -m outside tests/sandbox

.tools/samples/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	touch $@
