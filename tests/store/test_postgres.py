"""What only a shared database needs: notifications from other nodes, outages, and who is let in."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.heartbeat import Heartbeat
from mtlsgw.store.records import TIMEOUT_SECONDS
from pki.errors import UserError
from tests.client.fake_gateway import ThreadedServer
from tests.support.gateway import PATIENCE

pytestmark = pytest.mark.outside


def open_database(url):
    from mtlsgw.store.postgres import Postgres, read_url

    return Postgres(read_url(url))


def put(records):
    records.put("block", "key", time.time())


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not condition():
            await trio.sleep(0.02)


async def listening(store, nursery):
    first = store.next_change("anything")
    nursery.start_soon(store.run)
    await until(first.is_set)
    return store


def is_stale(store, outage):
    with suppress(Refused):
        return not store.good_for(outage)
    return True


def test_nodes_that_start_together_migrate_once(postgres, database):
    with ThreadPoolExecutor(6) as threads:
        for opened in threads.map(open_database, [postgres.url(database)] * 6):
            opened.close()
    assert postgres.sql("SELECT version FROM migrations", database) == [(1,)]


def test_a_newer_schema_is_left_alone(node, postgres, database):
    node()
    postgres.sql("INSERT INTO migrations VALUES (2)", database)
    with pytest.raises(UserError, match="newer mtlsgw"):
        node()


async def test_a_change_wakes_other_nodes_for_its_kind_alone(node, nursery):
    here, there = await listening(node(), nursery), node()
    blocks, others = here.next_change("block"), here.next_change("other")
    await there.transact(put)
    await until(blocks.is_set)
    assert not others.is_set()


async def test_after_a_lost_connection_everything_counts_as_changed(node, nursery, postgres):
    store = await listening(node(), nursery)
    changed = store.next_change("block")
    postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'mtlsgw'")
    await until(changed.is_set)
    await store.transact(put)


async def test_connections_that_died_while_idle_fail_nothing(node, postgres):
    store = node()
    with postgres.stopped(), pytest.raises(Refused) as refusal:
        await store.transact(put)
    assert refusal.value.reason is Reason.STORE_UNAVAILABLE
    await store.transact(put)
    with postgres.stopped():
        pass
    await store.transact(put)


async def test_a_frozen_server_gives_refusals_and_frees_every_thread(node, nursery, postgres):
    store, reasons = await listening(node(), nursery), []
    threads = threading.active_count()

    async def attempt():
        with pytest.raises(Refused) as refusal:
            await store.transact(put, lock="block")
        reasons.append(refusal.value.reason)

    with postgres.frozen():
        with trio.fail_after(4 * TIMEOUT_SECONDS):
            async with trio.open_nursery() as tasks:
                for _ in range(100):
                    tasks.start_soon(attempt)
        await until(lambda: store.last_error and is_stale(store, 3))
        assert "cannot be reached" in store.warnings()[0]
    assert reasons == [Reason.STORE_UNAVAILABLE] * 100
    assert threading.active_count() <= threads + store.threads + 1
    await until(lambda: not store.last_error)
    assert not is_stale(store, PATIENCE)
    assert await store.transact(lambda records: records.scan("block")) == {}


class Cutter(ThreadedServer):
    """Once `armed`, lets a COMMIT through to the server, and hangs up in place of its answer."""

    def __init__(self, port):
        self.target, self.armed, self.cutting = port, False, False
        super().__init__()

    def _serve(self, near):
        with near, socket.create_connection(("127.0.0.1", self.target)) as far:
            threading.Thread(target=self._forward, args=[near, far], daemon=True).start()
            with suppress(OSError):
                while (data := far.recv(65536)) and not self.cutting:
                    near.sendall(data)
                self.armed = self.cutting = False
                near.shutdown(socket.SHUT_RDWR)

    def _forward(self, near, far):
        with suppress(OSError):
            while data := near.recv(65536):
                self.cutting = self.armed and b"COMMIT\0" in data
                far.sendall(data)
            far.shutdown(socket.SHUT_WR)


async def test_work_whose_commit_went_unanswered_is_not_repeated(postgres, database):
    from mtlsgw.store.shared import SharedStore

    def count(records):
        records.put("counter", "", (records.get("counter", "") or 0) + 1)

    with closing(Cutter(postgres.port)) as cutter:
        port = cutter.url.rpartition(":")[2].partition("/")[0]
        url = postgres.url(database).replace(f":{postgres.port}/", f":{port}/")
        with closing(SharedStore(open_database(f"{url}?sslmode=disable"))) as store:
            cutter.armed = True
            with pytest.raises(Refused):
                await store.transact(count)
            assert await store.transact(lambda records: records.get("counter", "")) == 1


def test_a_server_that_asks_for_nothing_is_refused(postgres, database):
    client = postgres.folder / "client"
    certificate = f"?sslcert={client}/cert.pem&sslkey={client}/key.pem"
    for password, query in [(None, ""), ("unasked", ""), (None, certificate)]:
        with pytest.raises(UserError, match="neither a password nor a certificate"):
            open_database(postgres.url(database, "open", password) + query)
    open_database(postgres.url(database, "certified", None) + certificate).close()


def test_a_certificate_login_is_recognised_in_any_language(postgres, database, monkeypatch):
    import psycopg

    from mtlsgw.store.postgres import PostgresConnection

    def translated(*arguments, **options):
        try:
            return connect(*arguments, **options)
        except psycopg.OperationalError:
            raise psycopg.OperationalError("FATAL: Anmeldung abgelehnt") from None

    connect, client = PostgresConnection.connect, postgres.folder / "client"
    monkeypatch.setattr(PostgresConnection, "connect", translated)
    certificate = f"?sslcert={client}/cert.pem&sslkey={client}/key.pem"
    open_database(postgres.url(database, "certified", None) + certificate).close()


async def test_the_servers_idle_timeout_ends_no_connection(node, nursery, postgres, caplog):
    with postgres.setting("idle_session_timeout", "200ms"):
        store = await listening(node(), nursery)
        changed = store.next_change("anything")
        await trio.sleep(2.5)
    assert not changed.is_set() and not caplog.records


async def test_no_connections_pile_up_while_a_standby_is_away(
    node, nursery, postgres, monkeypatch, tmp_path
):
    monkeypatch.setattr("mtlsgw.store.postgres.TIMEOUT_SECONDS", 1)
    store, seen = node(), set()
    store.guard(Heartbeat(tmp_path), None)  # So that it writes, as a gateway does.
    await listening(store, nursery)
    waiting = "SELECT pid FROM pg_stat_activity WHERE usename = 'mtlsgw' AND state = 'active'"

    def has_tried_often():
        seen.update(postgres.sql(waiting))
        return len(seen) >= 5

    with postgres.setting("synchronous_standby_names", "absent"):
        await until(has_tried_often)
        assert store.last_error and len(postgres.sql(waiting)) <= 2
    await until(lambda: not store.last_error)


async def test_records_expire_by_the_servers_clock(node, monkeypatch):
    store, now = node(), time.time()
    await store.transact(lambda records: records.put("run", "key", 1, records.now + 3600))
    monkeypatch.setattr(time, "time", lambda: now + 40 * 86400)
    await store.transact(lambda records: records.purge(), lock="purge")
    assert await store.transact(lambda records: records.get("run", "key")) == 1
