.PHONY: policy-outside

# With DEFINITIONS=FILE, a JSON list of real tool definitions is tried too.
policy-outside: .venv/installed .tools/policy/installed ## Test argument rules against the real server-filesystem
	$(BIN)/pytest -q -m outside tests/policy

.tools/policy/installed: tests/policy/policy.mk | .tools/node/bin/node
	$(NPM_INSTALL) --prefix $(@D) @modelcontextprotocol/server-filesystem@2026.8.31
	$(NPM_INSTALL) --prefix $(@D)/old @modelcontextprotocol/server-filesystem@2025.3.28 zod@3
	touch $@
