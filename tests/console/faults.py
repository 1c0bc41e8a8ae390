"""A single gateway or a fleet of two, and the things that go wrong with it."""

import json
import os
import resource
from contextlib import closing, contextmanager

import httpx2

from mtlsgw.audit.format import rotated_files
from pki.grant import Role
from tests.console.parts import GRANTS, hold
from tests.fleet.rig import FLEET
from tests.support.gateway import eventually, free_port

# Runs the backend in its arguments, unless a file says that it is broken: for all, or for one.
BREAKABLE = """import os, runpy, sys
folder = os.path.dirname(os.environ["RECORD"])
if {"broken", "broken-" + os.environ["WHO"]} & set(os.listdir(folder)):
    sys.exit("the token file is gone")
runpy.run_path(sys.argv.pop(1))"""
ERROR = '{"jsonrpc": "2.0", "id": $ID, "error": {"code": 401, "message": "private words"}}\n'


class Site:
    """`here` serves the console. In a fleet, `there` is another node."""

    def __init__(self, gateway=None, fleet=None, **settings):
        self.fleet = fleet
        self.nodes = [fleet.add(), fleet.add()] if fleet else [gateway]
        self.here, self.there = self.nodes[0], self.nodes[-1]
        usual = {"limits": {"rate": "10000/s"}, "approvals": {"wait": "1ms"}}
        for node in self.nodes:
            node.monitor = free_port()
            node.configure(
                monitor=f"127.0.0.1:{node.monitor}",
                backends=self._backends(node),
                **usual | (FLEET if fleet else {}) | settings,
            )
            node.start()
        self.root = self.here.client("root", roles=Role.ADMIN | Role.AUDITOR)

    def _backends(self, node):
        held = node.backend("--tools", "search,delete", tools={"delete": {"access": "destructive"}})
        breakable = node.backend("--tools", "ping", record="own", env={"WHO": "{{cert:name}}"})
        breakable["command"][2:2] = ["-c", BREAKABLE]
        return {"b": held, "own": breakable, "up": node.backend(record="up")}

    def reload(self, **settings):
        assert all(node.reload(**settings) for node in self.nodes)

    def caller(self, name, node=None, *arguments):
        return (node or self.there).connect(self.here.issue(name, tools=["*/*"]), *arguments)

    def approver(self, name):
        return self.there.connect(self.here.issue(name, **GRANTS["approver"]))

    def command(self, *arguments, identity=None):
        return self.here.run(*arguments, identity=identity or self.root.identity)

    def status(self):
        return self.root.http.get("/api/v1/status").json()

    def backend(self, name):
        return next(each for each in self.status()["backends"] if each["name"] == name)

    def monitored(self, path):
        return httpx2.get(f"http://127.0.0.1:{self.here.monitor}{path}", trust_env=False)

    def metric(self, name):
        lines = self.monitored("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"mtlsgw_{name} "))

    def block(self, name):
        assert self.root.http.post("/api/v1/block", json={"name": name}).status_code == 200

    def approved(self, caller, approver, **arguments):
        """The address of a request that has been approved."""
        address = hold(caller, **arguments)
        body = {"id": address.rpartition("/")[2], "approve": True}
        assert approver.http.post("/api/v1/approvals/decide", json=body).status_code == 200
        return address

    def rows(self, **wanted):
        """Once there are some. A fleet's must be shipped first."""
        return eventually(lambda: self.root.http.get("/api/v1/audit", params=wanted).json()["rows"])

    # Faults

    @contextmanager
    def broken(self, identity=None):
        flag = self.here.records / (f"broken-{identity}" if identity else "broken")
        flag.touch()
        try:
            yield
        finally:
            flag.unlink()

    @contextmanager
    def withholding(self, *tools):
        """The lock has another definition of these tools, or of `search`."""
        lock = self.here.site / "tools.lock"
        assert self.here.run("lock").returncode == 0
        content = json.loads(lock.read_text())
        for tool in tools or ["search"]:
            content["backends"]["b"][tool]["description"] = "As it was reviewed."
        lock.write_text(json.dumps(content))
        assert self.here.reload()
        yield
        assert self.here.run("lock").returncode == 0 and self.here.reload()

    @contextmanager
    def disk_full(self):
        caller = self.caller("writer", self.here)
        assert caller.call("search").reason is None  # A later child would inherit the limit.
        pid, size = self.here.process.pid, (self.here.state / "audit/audit.jsonl").stat().st_size
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            assert caller.call("search").reason == "audit_unavailable"
            yield
        finally:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
        eventually(lambda: self.monitored("/readyz").status_code == 200)

    def write_records(self, count):
        """At least so many, in batches."""
        caller = self.caller("filler", self.there, "2025-03-26")
        with closing(caller.http):
            for _ in range(0, count, 20):
                batch = [caller.compose("tools/list")[0] for _ in range(10)]
                assert caller.post(batch).status == 200

    def forge(self, old, new):
        """Change text of the same length wherever the log that is shown has it."""
        if self.fleet:
            replaced = "convert_to(replace(convert_from(lines, 'UTF8'), %s, %s), 'UTF8')"
            change = f"UPDATE audit_blocks SET lines = {replaced} WHERE position(%s IN lines) > 0"
            self.fleet.postgres.sql(change, self.fleet.database, [old, new, old.encode()])
            return
        for path in (self.here.state / "audit").glob("audit*.jsonl"):
            with path.open("r+b") as file:
                if (offset := file.read().find(old.encode())) >= 0:
                    os.pwrite(file.fileno(), new.encode(), offset)

    def remove_oldest(self):
        """The oldest file; in a fleet, the oldest block of another node's chain."""
        if self.fleet:
            chain = json.loads(self.there.lines()[0])["chain"]
            oldest = "DELETE FROM audit_blocks WHERE chain = %s AND first_seq = 1"
            self.fleet.postgres.sql(oldest, self.fleet.database, [chain])
        else:
            eventually(lambda: rotated_files(self.here.state / "audit").get(1)).unlink()

    def await_state(self, state):
        eventually(lambda: self.status()["verification"]["state"] == state, 60)
