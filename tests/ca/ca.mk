.PHONY: pkilint

# In an environment of its own, so that its requirements never bear on ours.
.tools/pkilint/installed:
	$(PYTHON) -m venv .tools/pkilint
	.tools/pkilint/bin/pip install --quiet pkilint
	touch $@

pkilint: .venv/installed .tools/pkilint/installed ## Lint all that the CA issues
	$(BIN)/pytest -q -m outside tests/ca
