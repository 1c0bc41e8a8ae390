"""The database of a fleet. Transactions take advisory locks, and tell every node of changes."""

import hashlib
import os
import re
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from mtlsgw.store.records import PATIENCE_SECONDS, UNWATCHED, Transaction, describe
from pki.errors import UserError

# Connections to PostgreSQL that never hang, and only to a server that asks who we are.

Parameters = Mapping[str, str]

NO_FILE = f"{os.devnull}/none"
LOCAL_HOSTS = ("", "localhost", "127.0.0.1", "::1")
SESSION = (
    "SET synchronous_commit = on;"
    f" SET statement_timeout = '{PATIENCE_SECONDS}s';"
    # So that a node which freezes, or is cut off, lets go of its locks.
    f" SET idle_in_transaction_session_timeout = '{2 * PATIENCE_SECONDS}s'"
)


class Silent(psycopg.OperationalError):
    """The server did not answer in time."""


class PostgresConnection(psycopg.Connection[tuple[Any, ...]]):
    """A server that has frozen still acknowledges packets, so no TCP setting would notice it."""

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(_bounded(gen), *arguments, **options)


def _bounded(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    deadline, ready = time.monotonic() + PATIENCE_SECONDS, None
    try:
        while ready or time.monotonic() < deadline:
            ready = yield steps.send(ready)
    except StopIteration as done:
        return done.value
    raise Silent(f"PostgreSQL did not answer within {PATIENCE_SECONDS} seconds")


def read_url(url: str) -> dict[str, str]:
    """libpq's parameters. Its own complaints can quote the password, so none is passed on."""
    # After a stray @ or /, libpq would take a piece of the password for the host.
    authority, _, rest = url.partition("://")[2].partition("/")
    try:
        if not url.startswith(("postgresql://", "postgres://")):
            raise ValueError
        if authority.count("@") > 1 or "@" in rest.partition("?")[0]:
            raise ValueError
        given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        if not re.fullmatch(r"[\d,]*", given.get("port", "")):  # With no @, it is the password.
            raise ValueError
    except (psycopg.Error, ValueError):
        raise UserError(
            "`store` is not a URL like postgresql://USER:PASSWORD@HOST/DATABASE, or has an unknown"
            " parameter; in a password, write @ as %40, / as %2F and % as %25"
        ) from None
    hosts = f"{given.get('host', '')},{given.get('hostaddr', '')}".split(",")
    local = all(host in LOCAL_HOSTS or host.startswith("/") for host in hosts)
    defaults = {"sslmode": "prefer" if local else "verify-full", "application_name": "mtlsgw"}
    # Not from the home folder, where libpq would look and a backend might too.
    defaults |= {"sslcert": NO_FILE, "target_session_attrs": "read-write"}
    if not (defaults | given)["sslmode"].startswith("verify-"):
        # While the server is down a backend could listen in its place, and ask for the password.
        defaults["require_auth"] = "!password,!md5"
    fixed = {"passfile": NO_FILE, "client_encoding": "UTF8"}
    return defaults | given | fixed | {"connect_timeout": str(PATIENCE_SECONDS)}


def connect(parameters: Parameters) -> PostgresConnection:
    connection = PostgresConnection.connect(make_conninfo(**parameters), autocommit=True)
    try:
        if not (connection.pgconn.used_password or _demands_certificate(parameters)):
            raise psycopg.OperationalError(
                "PostgreSQL asks for neither a password nor a certificate, so it would let a"
                " backend in too; use scram-sha-256 or cert in its pg_hba.conf"
            )
        connection.execute(SESSION)
    except BaseException:
        connection.close()
        raise
    return connection


def _demands_certificate(parameters: Parameters) -> bool:
    """Servers ask for one even when they need none, so only going without it tells."""
    if parameters["sslcert"] == NO_FILE:
        return False
    try:
        PostgresConnection.connect(make_conninfo(**{**parameters, "sslcert": NO_FILE})).close()
    except psycopg.OperationalError as error:
        if not re.search(r"certificate|pg_hba\.conf|password", str(error)):
            raise  # A full or restarting server proves nothing.
        return True
    return False


# The database of a fleet. Transactions take advisory locks, and tell every node of changes.

CHANGES = "mtlsgw_changes"
PURGED_AT_ONCE = 1000
PURGE_DELAY_SECONDS = 300  # A node whose clock runs fast must not remove what others still need.

# Append only: the position of a step is the schema version that it leads from. Nodes of the
# version before go on running through an upgrade, so a step may only add.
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


class SharedTransaction(Transaction):
    def purge(self) -> bool:
        """A few at a time, passing over those in use, so that it can be part of no deadlock."""
        purged = self.execute(
            "DELETE FROM records WHERE (kind, key) IN (SELECT kind, key FROM records"
            " WHERE expires <= ? LIMIT ? FOR UPDATE SKIP LOCKED) RETURNING 1",
            (self.now - PURGE_DELAY_SECONDS, PURGED_AT_ONCE),
        )
        return len(purged) == PURGED_AT_ONCE


class Postgres:
    errors: tuple[type[Exception], ...] = (psycopg.Error,)
    conflicts: tuple[type[Exception], ...] = (psycopg.errors.SerializationFailure,)

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._idle: deque[PostgresConnection] = (
            deque()
        )  # Its appends and pops are safe from any thread.
        try:
            with self.transaction("schema") as transaction:
                _migrate(transaction)
        except psycopg.Error as error:
            raise UserError(f"cannot open the store: {describe(error)}") from None

    @contextmanager
    def transaction(self, lock: str | None) -> Iterator[Transaction]:
        connection = self._begin(lock)
        try:
            transaction = SharedTransaction(partial(_execute, connection))
            yield transaction
            _commit(connection, transaction.changed - UNWATCHED)
        except psycopg.Error:
            connection.close()  # Which rolls back, and waits for nothing.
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

    def _begin(self, lock: str | None) -> PostgresConnection:
        """An idle connection may have died. Nothing has happened yet, so another can be tried."""
        with suppress(IndexError):
            while True:
                try:
                    return _begin(self._idle.pop(), lock)
                except (Silent, psycopg.errors.QueryCanceled):
                    self.close()
                    raise
                except psycopg.Error:
                    continue
        return _begin(connect(self._parameters), lock)

    @contextmanager
    def listen(self) -> Iterator["Ear"]:
        with closing(connect(self._parameters)) as connection:
            yield Ear(connection)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class Ear:
    """Notifications come in the order of their commits: an echo shows that none is outstanding."""

    def __init__(self, connection: PostgresConnection) -> None:
        self._connection = connection
        self._echoes = f"mtlsgw_echo_{os.urandom(8).hex()}"
        connection.execute(f"LISTEN {CHANGES}; LISTEN {self._echoes}")

    def fileno(self) -> int:
        return self._connection.fileno()

    def call(self, transaction: Transaction) -> float:
        """Ask for an echo, and return the server's time.

        It is sent on another connection, as real changes are, and only if records can be read.
        """
        rows = transaction.execute(
            "SELECT date_part('epoch', clock_timestamp()), pg_notify(?, ''),"
            " EXISTS (SELECT FROM records)",
            (self._echoes,),
        )
        return float(rows[0][0])

    def hear(self) -> tuple[set[str], bool]:
        """The kinds that have changed, and whether the echo has come. Never waits."""
        link = self._connection.pgconn
        link.consume_input()
        notes = [(each.relname.decode(), each.extra.decode()) for each in iter(link.notifies, None)]
        return {kind for to, kind in notes if to == CHANGES}, (self._echoes, "") in notes


def _begin(connection: PostgresConnection, lock: str | None) -> PostgresConnection:
    # With a lock, each read must see what its last holder wrote. With none, all see one moment.
    opening = "BEGIN ISOLATION LEVEL REPEATABLE READ"
    if lock is not None:
        number = int.from_bytes(hashlib.sha256(ascii(lock).encode()).digest()[:8]) >> 1
        opening = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({number})"
    try:
        connection.execute(opening, prepare=False)
    except BaseException:
        connection.close()
        raise
    return connection


def _execute(
    connection: PostgresConnection, statement: str, parameters: Sequence[Any] = ()
) -> list[tuple[Any, ...]]:
    cursor = connection.execute(statement.replace("?", "%s"), parameters, binary=True)
    return cursor.fetchall() if cursor.description else []


def _commit(connection: PostgresConnection, changed: set[str]) -> None:
    notices = [f"NOTIFY {CHANGES}, {sql.quote(kind, connection)}" for kind in changed]
    connection.execute("; ".join([*notices, "COMMIT"]), prepare=False)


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
