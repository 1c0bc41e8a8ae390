"""A PostgreSQL of the tests' own, from Debian's package, on loopback."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psutil

from pki.authority import Authority
from tests.support.gateway import eventually, free_port, grant

PASSWORD = "p@ss/w0rd of the%store"
# The role `open` is let in with nothing, and `certified` with a certificate.
ACCESS = """
host    all open      127.0.0.1/32 trust
hostssl all certified 127.0.0.1/32 cert
host    all all       127.0.0.1/32 scram-sha-256
"""


class Server:
    def __init__(self):
        self.bin = max(Path("/usr/lib/postgresql").glob("*/bin"))
        self.folder = Path(tempfile.mkdtemp(prefix="mtlsgw-postgres-"))
        self.port, self._names = free_port(), itertools.count()
        nobody = pwd.getpwnam("nobody")  # It will not run as root.
        self._owner = {"user": nobody.pw_uid, "group": nobody.pw_gid} if os.geteuid() == 0 else {}
        self._create()
        self.start()
        self.sql("CREATE ROLE open LOGIN SUPERUSER; CREATE ROLE certified LOGIN SUPERUSER")
        self.sql(f"CREATE ROLE mtlsgw LOGIN PASSWORD '{PASSWORD}'")

    def _create(self):
        ca = Authority.create(self.folder / "ca", "Database CA")
        ca.issue_server(["127.0.0.1"], self.folder / "server")
        ca.issue("certified", grant(["none"]), self.folder / "client")
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "access").write_text(ACCESS)
        for path in [self.folder, *self.folder.rglob("*")] if self._owner else ():
            shutil.chown(path, **self._owner)
        options = ["-U", "admin", "--pwfile=password", "-E", "UTF8", "--locale=C.UTF-8", "-N"]
        command = [self.bin / "initdb", "-D", "data", *options]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self._owner)

    def start(self):
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "hba_file": self.folder / "access",
            "fsync": "off",  # The tests stop the server, never the machine.
            "ssl": "on",
            **{f"ssl_{n}_file": self.folder / "server" / f"{n}.pem" for n in ("ca", "cert", "key")},
        }
        command = [
            self.bin / "postgres",
            "-D",
            "data",
            *(f"--{k}={v}" for k, v in settings.items()),
        ]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=log, **self._owner)
        self._await_ready(self.port)

    def stop(self):
        """With no shutdown, as in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Its connections stay open, and it answers none."""
        main = psutil.Process(self.process.pid)
        main.suspend()
        everyone = [main, *main.children()]
        try:
            _signal(everyone, signal.SIGSTOP)
            yield
        finally:
            _signal(everyone, signal.SIGCONT)

    def database(self):
        """The name of a new one."""
        name = f"fleet{next(self._names)}"
        self.sql(f"CREATE DATABASE {name} OWNER mtlsgw")
        return name

    @contextmanager
    def setting(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        try:
            eventually(lambda: self.sql(f"SHOW {name}") == [(value,)])
            yield
        finally:
            self.sql(f"ALTER SYSTEM RESET {name}")
            self.sql("SELECT pg_reload_conf()")

    def dump(self, database):
        command = [self.bin / "pg_dump", "--clean", self.url(database)]
        return subprocess.run(command, check=True, capture_output=True).stdout

    def restore(self, database, dump):
        """In one transaction, so a node that is running loses no connection."""
        command = [self.bin / "psql", "-X1", "-v", "ON_ERROR_STOP=1", self.url(database)]
        subprocess.run(command, input=dump, check=True, capture_output=True)

    @contextmanager
    def pooled(self, database):
        """The URL of a PgBouncer in transaction mode."""
        port, users, config = free_port(), self.folder / "users", self.folder / "pgbouncer.ini"
        users.write_text(f'"mtlsgw" "{PASSWORD}"\n')
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\npool_mode = transaction\n"
        )
        with subprocess.Popen(["/usr/sbin/pgbouncer", "-q", config], **self._owner) as pooler:
            try:
                self._await_ready(port)
                yield self.url(database).replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()

    def _await_ready(self, port):
        ready = [self.bin / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
        eventually(lambda: subprocess.run(ready).returncode == 0)

    def url(self, database, user="mtlsgw", password=PASSWORD):
        login = f"{user}:{quote(password, safe='')}" if password else user
        return f"postgresql://{login}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, database="postgres", parameters=None):
        import psycopg

        with psycopg.connect(self.url(database, "admin"), autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
