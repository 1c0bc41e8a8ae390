.PHONY: fleet

# The tests start their own PostgreSQL and HAProxy on loopback, and use no running service.
fleet: .venv/installed .tools/fleet/installed ## Test three nodes with PostgreSQL and HAProxy
	$(BIN)/pytest -q -m '' tests/store tests/fleet

.tools/fleet/installed:
	ls /usr/lib/postgresql/*/bin/initdb /usr/sbin/haproxy > /dev/null 2>&1 || \
	    $$([ $$(id -u) = 0 ] || echo sudo) sh -c 'apt-get update -qq && \
	    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends postgresql haproxy'
	mkdir -p $(@D)
	touch $@
