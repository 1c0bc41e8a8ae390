.PHONY: fleet

# The tests start their own PostgreSQL, PgBouncer and HAProxy on loopback, and use no running service.
fleet: .venv/installed .tools/fleet/installed ## Test three nodes with PostgreSQL and HAProxy
	$(BIN)/pytest -q -m '' tests/store tests/fleet

.tools/fleet/installed: tests/fleet/fleet.mk
	ls /usr/lib/postgresql/*/bin/initdb /usr/sbin/haproxy /usr/sbin/pgbouncer \
	    /usr/lib/*/faketime/libfaketime.so.1 > /dev/null 2>&1 || \
	    $$([ $$(id -u) = 0 ] || echo sudo) sh -c 'apt-get update -qq && \
	    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
	    postgresql haproxy pgbouncer libfaketime'
	mkdir -p $(@D)
	touch $@
