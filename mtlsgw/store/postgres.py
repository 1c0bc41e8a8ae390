"""The database of a fleet: connections to PostgreSQL, transactions and change notifications.

A connection never waits for ever, even on a server that has frozen. A server that lets us in with
no password or certificate is refused, because a backend on this host could get in too.

A transaction's lock is an advisory lock, so it holds across all nodes. Its commit notifies every
node of the kinds that it changed.
"""

import hashlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from mtlsgw.store.records import TIMEOUT_SECONDS, UNWATCHED, Transaction, describe
from pki.errors import UserError

Parameters = Mapping[str, str]

NO_FILE = f"{os.devnull}/none"  # A path that cannot exist.
LOCAL_HOSTS = ("", "localhost", "127.0.0.1", "::1")
SESSION = (
    "SET synchronous_commit = on;"
    f" SET statement_timeout = '{TIMEOUT_SECONDS}s';"
    # So that a node which freezes, or is cut off, loses its locks.
    f" SET idle_in_transaction_session_timeout = '{2 * TIMEOUT_SECONDS}s';"
    # The connection that listens is always idle. Servers before version 14 lack this setting.
    " SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'"
)
# In pg_stat_activity. It tells a session from a later one that has the same process id.
SESSION_ID = "pid || ' ' || date_part('epoch', backend_start)"
MOST_ABANDONED = 100

CHANGES = "mtlsgw_changes"  # The notification channel. A payload is a kind of record.
PURGED_AT_ONCE = 1000
PURGE_DELAY_SECONDS = 300  # A transaction that began earlier may still count a record as live.

# Append only: the position of a step is the schema version that it leads from. Nodes of the
# previous version keep running during an upgrade, so a step may only add.
MIGRATIONS = [
    [
        'CREATE TABLE records (kind TEXT COLLATE "C", key TEXT COLLATE "C", value BYTEA NOT NULL,'
        " expires DOUBLE PRECISION NOT NULL, PRIMARY KEY (kind, key))",
        "CREATE INDEX records_by_expiry ON records (expires)",
        "CREATE TABLE audit_chains (chain TEXT PRIMARY KEY, state BYTEA NOT NULL)",
        "CREATE TABLE audit_blocks (id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,"
        " chain TEXT NOT NULL, first_seq BIGINT NOT NULL, last_seq BIGINT NOT NULL,"
        ' first_time TEXT COLLATE "C" NOT NULL, last_time TEXT COLLATE "C" NOT NULL,'
        " allowed BIGINT NOT NULL, refused BIGINT NOT NULL, lines BYTEA NOT NULL,"
        " UNIQUE (chain, last_seq))",
        "CREATE INDEX audit_blocks_by_start ON audit_blocks (first_time, id)",
        "CREATE INDEX audit_blocks_by_end ON audit_blocks (last_time, id)",
        "CREATE INDEX audit_blocks_by_chain ON audit_blocks (chain, last_time, id)",
    ],
]


# Connections.


class PostgresTimeout(psycopg.OperationalError):
    """The server did not answer in time."""


class PostgresConnection(psycopg.Connection[tuple[Any, ...]]):
    """A connection on which every wait has a deadline.

    TCP settings are not enough, because a frozen server's kernel still acknowledges packets.
    """

    on_timeout: Callable[[], None] | None = None

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return super().wait(_with_deadline(gen), *arguments, **options)
        except PostgresTimeout:
            if self.on_timeout:
                self.on_timeout()
            raise


def _with_deadline(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Drive one of psycopg's I/O generators, and fail if it is still waiting at the deadline."""
    deadline, ready = time.monotonic() + TIMEOUT_SECONDS, None
    try:
        while ready or time.monotonic() < deadline:
            ready = yield steps.send(ready)
    except StopIteration as done:
        return done.value
    raise PostgresTimeout(f"PostgreSQL did not answer within {TIMEOUT_SECONDS} seconds")


def read_url(url: str) -> dict[str, str]:
    """Turn the `store` URL into libpq's parameters, with safe defaults. Raises UserError.

    libpq's own error messages can quote the password, so none is passed on.
    """
    # After a stray @ or /, libpq would take a piece of the password for the host.
    authority, _, rest = url.partition("://")[2].partition("/")
    try:
        if not url.startswith(("postgresql://", "postgres://")):
            raise ValueError
        if authority.count("@") > 1 or "@" in rest.partition("?")[0]:
            raise ValueError
        given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        # If the @ is missing, libpq takes the password for the port.
        if not re.fullmatch(r"[\d,]*", given.get("port", "")):
            raise ValueError
    except (psycopg.Error, ValueError):
        raise UserError(
            "`store` is not a URL like postgresql://USER:PASSWORD@HOST/DATABASE, or has an unknown"
            " parameter; in a password, write @ as %40, / as %2F and % as %25"
        ) from None
    hosts = f"{given.get('host', '')},{given.get('hostaddr', '')}".split(",")
    local = all(host in LOCAL_HOSTS or host.startswith("/") for host in hosts)
    defaults = {"sslmode": "prefer" if local else "verify-full", "application_name": "mtlsgw"}
    # No certificate by default: libpq would look in the home folder, and a backend might too.
    defaults |= {"sslcert": NO_FILE, "target_session_attrs": "read-write"}
    if not (defaults | given)["sslmode"].startswith("verify-"):
        # While the server is down a backend could listen in its place, and ask for the password.
        defaults["require_auth"] = "!password,!md5"
    fixed = {"passfile": NO_FILE, "client_encoding": "UTF8"}
    return defaults | given | fixed | {"connect_timeout": str(TIMEOUT_SECONDS)}


def connect(parameters: Parameters, abandoned: deque[str]) -> PostgresConnection:
    """Connect, and fail unless the server demanded a password or a certificate.

    The sessions in `abandoned` are ended. If the new one ever times out, it is added there.
    """
    connection = PostgresConnection.connect(make_conninfo(**parameters), autocommit=True)
    try:
        if not (connection.pgconn.used_password or _demands_certificate(parameters)):
            raise psycopg.OperationalError(
                "PostgreSQL asks for neither a password nor a certificate, so it would let a"
                " backend in too; use scram-sha-256 or cert in its pg_hba.conf"
            )
        connection.execute(SESSION)
        _end_abandoned(connection, abandoned)
    except BaseException:
        connection.close()
        raise
    return connection


def _end_abandoned(connection: PostgresConnection, abandoned: deque[str]) -> None:
    """Closing a connection does not end its session while that waits, as for a standby."""
    sessions = "FROM pg_stat_activity WHERE"
    with suppress(IndexError):
        while True:
            ending = f"SELECT pg_terminate_backend(pid) {sessions} {SESSION_ID} = ?"
            _execute(connection, ending, [abandoned.pop()])
    [(own,)] = _execute(connection, f"SELECT {SESSION_ID} {sessions} pid = pg_backend_pid()")
    connection.on_timeout = partial(abandoned.append, own)


def _demands_certificate(parameters: Parameters) -> bool:
    """Whether the server rejects a connection without our certificate.

    Only trying shows that, because servers ask for a certificate even when they need none. libpq
    gives a rejection no code, and its text is in the server's language. So it counts only if the
    server then takes the certificate again: one that is full or restarting rejects both.
    """
    if parameters["sslcert"] == NO_FILE:
        return False
    try:
        PostgresConnection.connect(make_conninfo(**{**parameters, "sslcert": NO_FILE})).close()
    except psycopg.errors.ConnectionTimeout:
        raise
    except psycopg.OperationalError:
        PostgresConnection.connect(make_conninfo(**parameters)).close()
        return True
    return False


# Transactions and notifications.


class SharedTransaction(Transaction):
    """A transaction on PostgreSQL, where other nodes work at the same time."""

    def purge(self) -> bool:
        """Delete a batch of expired records. Locked ones are skipped, so it cannot deadlock."""
        purged = self.execute(
            "DELETE FROM records WHERE (kind, key) IN (SELECT kind, key FROM records"
            " WHERE expires <= ? LIMIT ? FOR UPDATE SKIP LOCKED) RETURNING 1",
            (self.earliest_now - PURGE_DELAY_SECONDS, PURGED_AT_ONCE),
        )
        return len(purged) == PURGED_AT_ONCE


class Postgres:
    """The `Database` of a fleet, with a pool of connections. Opening it migrates the schema."""

    errors: tuple[type[Exception], ...] = (psycopg.Error,)
    conflicts: tuple[type[Exception], ...] = (psycopg.errors.SerializationFailure,)

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._idle: deque[PostgresConnection] = deque()  # Appends and pops are thread-safe.
        self._abandoned: deque[str] = deque(maxlen=MOST_ABANDONED)
        try:
            with self.transaction("schema") as transaction:
                _migrate(transaction)
        except psycopg.Error as error:
            raise UserError(f"cannot open the store: {describe(error)}") from None
        except UserError:
            self.close()
            raise

    @contextmanager
    def transaction(self, lock: str | None) -> Iterator[Transaction]:
        connection, now = self._begin(lock)
        try:
            transaction = SharedTransaction(partial(_execute, connection), now)
            yield transaction
            _commit(connection, transaction.changed - UNWATCHED)
        except psycopg.Error:
            connection.close()  # This rolls back, without waiting.
            raise
        except BaseException:
            try:
                connection.execute("ROLLBACK")
            except psycopg.Error:
                connection.close()
            raise
        finally:
            if not connection.closed:
                self._idle.append(connection)

    def _begin(self, lock: str | None) -> tuple[PostgresConnection, float]:
        """Begin a transaction. If an idle connection is dead, try the next: no work has run."""
        with suppress(IndexError):
            while True:
                try:
                    return _begin(self._idle.pop(), lock)
                except (PostgresTimeout, psycopg.errors.QueryCanceled):
                    self.close()
                    raise
                except psycopg.Error:
                    continue
        return _begin(connect(self._parameters, self._abandoned), lock)

    @contextmanager
    def listen(self) -> Iterator["PostgresListener"]:
        with closing(connect(self._parameters, self._abandoned)) as connection:
            yield PostgresListener(connection)

    def close(self) -> None:
        """Close the idle connections. Later transactions open new ones."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class PostgresListener:
    """Receives the notifications of changes, and this node's own echoes (see `shared`)."""

    def __init__(self, connection: PostgresConnection) -> None:
        self._connection = connection
        self._echoes = f"mtlsgw_echo_{os.urandom(8).hex()}"
        connection.execute(f"LISTEN {CHANGES}; LISTEN {self._echoes}")

    def fileno(self) -> int:
        return self._connection.fileno()

    def send_echo(self, transaction: Transaction) -> None:
        """Send an echo when `transaction` commits.

        It is sent on another connection, as real changes are, and only if records can be read.
        """
        transaction.execute("SELECT pg_notify(?, ''), EXISTS (SELECT FROM records)", [self._echoes])

    def receive(self) -> tuple[set[str], bool]:
        """Return the kinds that have changed, and whether the echo has come. Never waits."""
        pgconn = self._connection.pgconn
        pgconn.consume_input()
        received = [(n.relname.decode(), n.extra.decode()) for n in iter(pgconn.notifies, None)]
        return {kind for to, kind in received if to == CHANGES}, (self._echoes, "") in received


def _begin(connection: PostgresConnection, lock: str | None) -> tuple[PostgresConnection, float]:
    """Also returns the server's time, as of when the lock was taken."""
    # With a lock, reads must see what its last holder wrote. With none, they see one snapshot.
    opening = "BEGIN ISOLATION LEVEL REPEATABLE READ"
    if lock is not None:
        number = int.from_bytes(hashlib.sha256(ascii(lock).encode()).digest()[:8]) >> 1
        opening = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({number})"
    try:
        clock = "SELECT date_part('epoch', clock_timestamp())"
        [(now,)] = connection.execute(f"{opening}; {clock}", prepare=False).set_result(-1)
    except BaseException:
        connection.close()
        raise
    return connection, now


def _execute(
    connection: PostgresConnection, statement: str, parameters: Sequence[Any] = ()
) -> list[tuple[Any, ...]]:
    cursor = connection.execute(statement.replace("?", "%s"), parameters, binary=True)
    return cursor.fetchall() if cursor.description else []


def _commit(connection: PostgresConnection, changed: set[str]) -> None:
    notifications = [f"NOTIFY {CHANGES}, {sql.quote(kind, connection)}" for kind in changed]
    connection.execute("; ".join([*notifications, "COMMIT"]), prepare=False)


def _migrate(transaction: Transaction) -> None:
    execute = transaction.execute
    if execute("SHOW server_encoding") != [("UTF8",)]:
        raise UserError("the store's database is not in UTF-8; make it with `createdb -E UTF8`")
    execute("CREATE TABLE IF NOT EXISTS migrations (version INTEGER PRIMARY KEY)")
    reached = execute("SELECT count(*) FROM migrations")[0][0]
    if reached > len(MIGRATIONS):
        raise UserError("the store was written by a newer mtlsgw; upgrade this node")
    for version in range(reached, len(MIGRATIONS)):
        for statement in MIGRATIONS[version]:
            execute(statement)
        execute("INSERT INTO migrations VALUES (?)", (version + 1,))
