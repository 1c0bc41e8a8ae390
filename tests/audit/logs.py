"""Making audit logs and reading them back."""

import json

from mtlsgw.audit.reader import Reader
from mtlsgw.audit.records import AuditEntry
from mtlsgw.audit.verify import verify
from mtlsgw.audit.writer import AuditLog
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Audit
from pki.grant import Grant

NO = Refused(Reason.TOOL_NOT_ALLOWED, "Not for you.")


def open_log(state_dir, **settings):
    return AuditLog(state_dir, Audit(**settings), b"k" * 32)


def entry(name="alice", tool="search", **fields):
    caller = name and Caller(name=name, grants=(Grant(),), serial="0a", attributes={"agent": "bot"})
    return AuditEntry(caller, "127.0.0.1", "tools/call", tool, "demo", **fields)


def call(log, name="alice", tool="search", outcome="ok", **fields):
    made = entry(name, tool, **fields)
    log.allowed(made)
    log.finished(made, outcome, 0.0125)
    return made


def lines(log):
    paths = sorted(log.folder.glob("audit*.jsonl"))
    return [line for path in paths for line in path.read_bytes().splitlines()]


def records(log, type=None):
    return [record for record in map(json.loads, lines(log)) if type in (None, record["type"])]


def events(log):
    return [record["event"] for record in records(log, "event")]


def verified(log, *heads):
    return verify(Reader(log.folder).every_line(), log.public_key, heads)
