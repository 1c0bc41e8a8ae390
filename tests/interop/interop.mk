NPM_SERVERS := $(foreach name,everything filesystem memory,@modelcontextprotocol/server-$(name)@2026.8.31)
NPM_CLIENTS := @modelcontextprotocol/sdk@1.32.3 @modelcontextprotocol/client@2.6.0 undici@7
PYPI_SERVERS := mcp-server-time==2026.10.19 mcp-server-git==2026.10.19

.PHONY: interop

interop: .venv/installed .tools/interop-npm/installed .tools/interop-pypi/installed ## Test published MCP clients and servers
	$(BIN)/pytest -q -m outside tests/interop

.tools/interop-npm/installed: tests/interop/interop.mk | .tools/node/bin/node
	$(NPM_INSTALL) --prefix $(@D) $(NPM_SERVERS) $(NPM_CLIENTS)
	touch $@

.tools/interop-pypi/installed: tests/interop/interop.mk
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PYPI_SERVERS)
	touch $@
