"""The gateway under test: its backends, its people, and the files that change under it."""

import copy
import os
import ssl
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from pki.grant import Role
from tests.controls.scenario import EVERY_TOOL
from tests.support.gateway import Gateway, tls_context

BACKEND = Path(__file__).with_name("backend.py")
VERSIONS = ("modern", "legacy")
SHARED = tuple(f"shared-{version}" for version in VERSIONS)
GRANTED = [f"*/{tool}" for tool in ("work", "gated", "held", "keyed", "check")]
CALL_SECONDS = 2  # The one default that is changed, so that hung calls end within the run.


@dataclass
class Person:
    name: str
    backends: tuple[str, ...]
    tls: dict[bool, ssl.SSLContext]  # By whether it offers HTTP/2.
    revoking: bool = False  # Or being blocked.
    revoked: bool = False
    blocked: bool = False


class Usage(NamedTuple):
    memory: int
    descriptors: int
    processes: int

    def beyond(self, other):
        return self.descriptors > other.descriptors, self.processes > other.processes


class Site(Gateway):
    def __init__(self, folder):
        super().__init__(folder)
        self.generation = 0  # Odd while the configuration is being swapped.
        self.gate_closed = False
        self.boss = self.issue("boss", 86400, approves=EVERY_TOOL, roles=Role.ADMIN)
        self.left_waiting = set()  # The names whose calls the approver passes over.
        self.crl = self.site / "crl.pem"
        self.first_crl = self.newest_crl()
        self.place_crl(self.first_crl)
        self.configure(trust={"ca": ["ca/ca.pem"], "crl": ["crl.pem"]}, backends=self.backends())

    def backends(self, renewed=()):
        """Those in `renewed` get another environment, so that their children are replaced."""
        rules = {"*": {"audit": ["n"], "arguments": {"who": {"const": "{{cert:name}}"}}}}
        check = {"n": "{{argument:n}}", "who": "{{argument:who}}", "act": "check"}
        rules["keyed"] = {"read_back": {"tool": "check", "arguments": check}}
        rules["held"] = {"approval": "always", **copy.deepcopy(rules["keyed"])}
        if self.gate_closed:
            rules["gated"] = {"arguments": {"n": {"maximum": -1}}}
        return {
            (name := f"{kind}-{version}"): {
                "command": [sys.executable, "-S", str(BACKEND), version],
                "shared": kind == "shared",
                "prefix": f"{name}_",
                "env": {"RECORDS": str(self.records)}
                | ({"OWNER": "{{cert:name}}"} if kind == "own" else {})
                | ({"GENERATION": str(self.generation)} if name in renewed else {}),
                "sandbox": {"write": [str(self.records)]},
                "timeout": f"{CALL_SECONDS}s",
                "tools": rules,
            }
            for kind in ("shared", "own")
            for version in VERSIONS
        }

    def person(self, name, *own):
        identity = self.issue(name, lifetime=86400, tools=GRANTED)
        contexts = {http2: tls_context(identity) for http2 in (False, True)}
        contexts[True].set_alpn_protocols(["h2"])
        return Person(name, (*SHARED, *own), contexts)

    def newest_crl(self):
        return (self.site / "ca" / "crl.pem").read_bytes()

    def place_crl(self, content):
        draft = self.crl.with_suffix(".new")
        draft.write_bytes(content)
        os.replace(draft, self.crl)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def children(self, shared):
        """This gateway's own backend processes: nothing else is ever signalled."""
        found = []
        for process in self.descendants():
            with suppress(psutil.Error):
                ours = process.cmdline()[2:3] == [str(BACKEND)]
                if ours and ("OWNER" not in process.environ()) == shared:
                    found.append(process)
        return found

    def usage(self):
        daemon = psutil.Process(self.process.pid)
        return Usage(daemon.memory_info().rss, daemon.num_fds(), len(self.descendants()))
