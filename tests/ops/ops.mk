OPS_SERVERS := $(foreach name,memory filesystem,@modelcontextprotocol/server-$(name)@2026.8.31)

.PHONY: systemd

# Needs root, to give the namespaces a range of user ids and a cgroup.
systemd: .venv/installed .tools/ops/wheels/built .tools/ops/npm/installed .tools/ops/promtool ## Follow the operations guide under real systemd (needs root)
	$(BIN)/pytest -q -m outside tests/ops

.tools/ops/debian:
	if ! { /usr/bin/python3 -c 'import ensurepip' && ls /lib/systemd/systemd /usr/bin/npx \
	        /usr/bin/curl /usr/bin/git /usr/bin/pgrep; } >/dev/null 2>&1; then \
	    apt-get update -qq && apt-get install -qq --yes --no-install-recommends \
	        systemd python3-venv curl git procps $$(test -x /usr/bin/npx || echo npm); \
	fi
	mkdir -p $(@D) && touch $@

# The dependencies, for the system's Python. The tests build mtlsgw's own wheel each time.
.tools/ops/wheels/built: pyproject.toml tests/ops/ops.mk | .venv/installed .tools/ops/debian
	rm -rf $(@D)
	$(BIN)/pip --python /usr/bin/python3 wheel --quiet --wheel-dir $(@D) . hatchling
	rm $(@D)/mtlsgw-*.whl
	touch $@

.tools/ops/npm/installed: tests/ops/ops.mk | .tools/ops/debian
	npm install --no-audit --no-fund --loglevel=error --prefix $(@D) $(OPS_SERVERS)
	touch $@

# Unpacked rather than installed, which would add a user and start a server.
.tools/ops/promtool:
	mkdir -p $(@D)
	cd $(@D) && { apt-get download prometheus || { apt-get update -qq && apt-get download prometheus; }; }
	dpkg-deb --fsys-tarfile $(@D)/prometheus_*.deb | tar -x -C $(@D) --strip-components=3 ./usr/bin/promtool
	rm $(@D)/prometheus_*.deb
