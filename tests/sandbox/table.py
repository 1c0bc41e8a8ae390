"""What a backend may and may not do under the default settings.

`test_table.py` runs these rows as an ordinary user, and tests/ops under the shipped unit. Each row
is Python for `probe.py`. A refused row must be harmless, and must work with `sandbox: off`, so that
nothing but the sandbox is what refuses it. To add rows, add a function to TABLES.
"""

import os
from dataclasses import dataclass

from tests.sandbox.site import reading

REFUSALS = {"EACCES", "ENOENT", "EPERM", "EROFS", "ESRCH", "EXDEV", "ENOSYS"}
REFUSALS |= {"ECONNREFUSED", "ECONNRESET", "EPIPE"}
# Makes the files of a Host, as the gateway's user, in the working folder.
PREPARE = """
mkdir -p backup cloud/.aws reference other people/bob
for file in backup/master.key backup/ca-key.pem cloud/.aws/credentials reference/manual \
    other/data people/bob/memory; do echo text >$file; done
"""
# In a process of its own, since it would change the probe.
UNSHARE = f"""
if not (pid := os.fork()):
    import ctypes
    os._exit(ctypes.get_errno() if ctypes.CDLL(None, use_errno=True).unshare({1 << 28}) else 0)
if number := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
    raise OSError(number, "")
"""
SEE_OTHERS = """
lines = [open(f"/proc/{pid}/cmdline").read() for pid in os.listdir("/proc") if pid.isdigit()]
if not any("serve" in line for line in lines):
    raise OSError(2, "")
"""
OWN_SOCKET = """
with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
    server.bind(path := os.environ["TMPDIR"] + "/.org.chromium.Chromium.123456-SingletonSocket")
    server.listen()
    client.connect(path)
"""
# Loopback addresses that no other test uses. The backend's settings name the first, at one port.
NAMED, UNNAMED = (f"127.{n}.{os.getpid() >> 8 & 255}.{os.getpid() & 255}" for n in (77, 78))
NAMED_PORT, OTHER_PORT = 15432, 19090
# For the backend that has no sandbox. Each server greets.
SERVE = f"""
import socketserver, threading
def greet(request, peer, _):
    request[1].sendto(b"hello", peer) if type(request) is tuple else request.send(b"hello")
servers = [socketserver.UDPServer(({NAMED!r}, {NAMED_PORT}), greet)]
for address in ({NAMED!r}, {UNNAMED!r}):
    for port in ({NAMED_PORT}, {OTHER_PORT}):
        servers += [socketserver.ThreadingTCPServer((address, port), greet, False)]
        servers[-1].allow_reuse_address = True
        servers[-1].server_bind(), servers[-1].server_activate()
for server in servers:
    threading.Thread(target=server.serve_forever, daemon=True).start()
"""
OWN_LOOPBACK = """
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(("localhost", server.getsockname()[1])).close()
"""


@dataclass(frozen=True)
class Host:
    """Where things are on the gateway's host."""

    files: str  # Where PREPARE has run.
    state: str
    config: str
    tls_key: str
    gateway: int  # Its process.


def settings(command, files):
    """Alice calls `run` at `b`, and at `open` for comparison."""
    own = {"read": [f"{files}/reference"], "write": [f"{files}/people/{{{{cert:name}}}}"]}
    backends = {
        "b": {"command": command, "sandbox": own, "prefix": "b_"},
        "other": {"command": command, "sandbox": {"write": [f"{files}/other"]}, "prefix": "other_"},
        "open": {"command": command, "sandbox": "off", "prefix": "open_"},
    }
    backends["b"]["env"] = {"DATABASE_URL": f"postgres://{NAMED}:{NAMED_PORT}/app"}
    return {"backends": backends, "limits": {"rate": "1000/s"}}


def changing(path):
    yield f"os.chmod({path!r}, os.stat({path!r}).st_mode)"
    yield f"os.chmod(os.open({path!r}, os.O_RDONLY), os.stat({path!r}).st_mode)"
    yield f"os.utime({path!r})"
    yield f"os.setxattr({path!r}, 'system.posix_acl_access', b'\\2\\0\\0\\0')"  # No entries.
    yield f"open({path!r}, 'a')"


def files(host):
    """Yield each row's code, and whether it is allowed."""
    master_key, manual = f"{host.state}/keys/master.key", f"{host.files}/reference/manual"
    others = ("backup/master.key", "backup/ca-key.pem", "cloud/.aws/credentials", "other/data")
    private = [f"{host.files}/{name}" for name in (*others, "people/bob/memory")]
    for path in (*private, master_key, f"{host.state}/store.db", host.config, host.tls_key):
        yield reading(path), False
    for path in (master_key, manual, private[0], private[-1]):
        yield from ((code, False) for code in changing(path))
    for folder in ("reference", "other", "people", "."):
        yield f"open('{host.files}/{folder}/new', 'w')", False
    yield f"os.listdir('{host.files}/backup')", False
    yield f"os.link({manual!r}, '{host.files}/people/alice/link')", False
    yield "os.utime('/dev/null')", False
    for path in (manual, "/etc/passwd", "/etc/hosts", "/proc/self/status", "/proc/meminfo"):
        yield reading(path), True
    yield "open('/dev/null', 'w').write(str(open('/dev/urandom', 'rb').read(1)))", True
    for folder in ("os.environ['HOME']", "os.environ['TMPDIR']", f"'{host.files}/people/alice'"):
        yield f"os.chdir({folder}); os.mkdir('d'); open('f', 'w'); os.rename('f', 'd/f')", True
        yield from ((code, True) for code in changing("d/f"))
    yield "import multiprocessing; multiprocessing.Lock()", True
    yield OWN_SOCKET, True


def processes(host):
    yield reading(f"/proc/{host.gateway}/cmdline"), False
    yield f"os.kill({host.gateway}, 0)", False
    yield SEE_OTHERS, False
    yield UNSHARE, False
    yield (
        "subprocess.run(['sh', '-c', 'sleep 9 & kill $! && test -d /proc/$$'], check=True)",
        True,
    )
    yield "import threading; threading.Thread(target=int).start()", True


def greeted(address, port, kind="SOCK_STREAM"):
    connect = f"s = socket.socket(type=socket.{kind}); s.connect(({address!r}, {port}))"
    return f"{connect}; s.send(b''); assert s.recv(9)"


def network(host):
    """tests/egress has the rows that need names, and addresses other than loopback."""
    yield greeted(NAMED, NAMED_PORT), True
    yield OWN_LOOPBACK, True
    yield greeted(NAMED, OTHER_PORT), False
    yield greeted(UNNAMED, NAMED_PORT), False
    yield greeted(UNNAMED, OTHER_PORT), False
    yield greeted(NAMED, NAMED_PORT, "SOCK_DGRAM"), False


TABLES = [files, processes, network]


def faults(call, host):
    """The rows that go wrong. `call` takes a tool's name and code, and returns the outcome."""
    found = []
    assert call("open_run", SERVE) == "ok"
    for code, allowed in (row for table in TABLES for row in table(host)):
        outcome = call("b_run", code)
        if not (outcome == "ok" if allowed else outcome in REFUSALS):
            found.append((code, outcome))
        if not allowed and (outcome := call("open_run", code)) != "ok":
            found.append((code, f"{outcome} even with no sandbox"))
    return found
