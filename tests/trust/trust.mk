.PHONY: pkits

pkits: .venv/installed .tools/pkits/installed ## Run NIST's path validation tests
	$(BIN)/pytest -q -m outside tests/trust

.tools/pkits/installed: tests/trust/trust.mk | .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) cryptography_vectors==50.0.2
	touch $@
