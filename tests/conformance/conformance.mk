CONFORMANCE_SUITE := @modelcontextprotocol/conformance@0.2.0-alpha.12

.PHONY: conformance

conformance: .venv/installed .tools/node/bin/node .tools/conformance/installed ## Run the official MCP conformance suite
	$(BIN)/pytest -q -rP -m outside tests/conformance

# The suite needs Node 22 or later, and Debian 12 has 18.
.tools/node/bin/node:
	if node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null; then \
	    mkdir -p $(@D) && ln -sf "$$(command -v node)" $@; \
	elif command -v micromamba >/dev/null; then \
	    micromamba create --quiet --yes --prefix $(CURDIR)/.tools/node -c conda-forge 'nodejs>=22'; \
	else \
	    npm install --silent --global --prefix .tools/node node@22; \
	fi

NPM_INSTALL := PATH="$(CURDIR)/.tools/node/bin:$$PATH" npm install --no-audit --no-fund --loglevel=error

.tools/conformance/installed: tests/conformance/conformance.mk | .tools/node/bin/node
	$(NPM_INSTALL) --prefix $(@D) $(CONFORMANCE_SUITE)
	touch $@
