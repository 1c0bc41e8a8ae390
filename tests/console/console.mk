.PHONY: console

console: .venv/installed .tools/console/installed .tools/fleet/installed ## Test the console in Chromium, on one gateway and on a fleet
	$(BIN)/pytest -q -m outside tests/console

.tools/console/installed:
	{ command -v chromium && command -v chromedriver && command -v pk12util; } >/dev/null || { \
	    apt-get update -qq && apt-get install -qq --yes --no-install-recommends \
	    chromium chromium-driver libnss3-tools fonts-dejavu-core; }
	mkdir -p $(@D) && touch $@
