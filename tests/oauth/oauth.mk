.PHONY: oauth

oauth: .venv/installed .tools/oauth/installed ## Test against a real authorization server
	$(BIN)/pytest -q -m outside tests/oauth

.tools/oauth/installed: tests/oauth/oauth.mk | .tools/node/bin/node
	$(NPM_INSTALL) --prefix $(@D) oidc-provider@9
	touch $@
