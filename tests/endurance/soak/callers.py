"""Well-behaved clients, which judge every reply that they get."""

import asyncio
import itertools
import random
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec import json

from benchmarks.load import Client, Http1, Http2
from tests.endurance.soak.harness import SHARED
from tests.endurance.soak.ledger import Check
from tests.support.gateway import META, MODERN

PATIENCE = 60
DROPPED = (OSError, EOFError)  # With TimeoutError, for a call that does not end.
ENVELOPE = {META + "protocolVersion": MODERN, META + "clientCapabilities": {}}
# In a thousand calls. The last three are forbidden.
MIX = {"echo": 833, "gated": 40, "progress": 40, "late": 20, "junk": 5, "repeat": 10, "cut": 2}
MIX |= {"secret": 20, "impostor": 20, "ill-typed": 10}
ACTS = [act for act, share in MIX.items() for _ in range(share)]
FORBIDDEN = {
    "secret": "tool_not_allowed",
    "impostor": "argument_not_allowed",
    "ill-typed": "invalid_arguments",
}
OWN_TOOL = ("gated", "secret", "held", "keyed")
CUT_OFF = ("revoked", "blocked")  # These also end calls that have been sent.
HARD_TIMES = {"rate_limited", "overloaded", "backend_unavailable", "outcome_unknown"}


class Caller:
    """One connection. Request ids start at 1 on each, so that they collide across callers."""

    def __init__(self, run, person, http2, modern):
        self.site, self.ledger = run.site, run.ledger
        self.person, self.http2, self.modern = person, http2, modern
        self.ids = itertools.count(1)

    async def connect(self):
        tls, url = self.person.tls[self.http2], urlsplit(f"{self.site.url}/mcp")
        self.reader, self.writer = await asyncio.open_connection(url.hostname, url.port, ssl=tls)
        self.http = (Http2 if self.http2 else Http1)(self.reader, self.writer, url)
        self.client = Client(self.http, self.modern)
        try:
            await self.client.open()
        except BaseException:
            self.vanish()
            raise
        return self

    def vanish(self):
        if self.http2:
            self.http.task.cancel()
        self.writer.transport.abort()

    def compose(self, act, backend=None, n=None):
        """The call's number, its id, and its headers and body. With `n`, it is a repeat."""
        name, id = self.person.name, next(self.ids)
        if n is None:
            n = self.ledger.number(name)
            if self.person.blocked:
                self.ledger.after_block.add(n)
        backend = backend or random.choice(self.person.backends)
        tool = f"{backend}_{act if act in OWN_TOOL else 'work'}"
        who = "someone-else" if act == "impostor" else name
        arguments = {"n": n, "act": 0 if act == "ill-typed" else act, "who": who}
        if act in FORBIDDEN or self.person.revoked:
            self.ledger.must_not_run.add(n)
        meta, headers = (
            {"progressToken": f"p{id}"} if act == "progress" else {},
            self.client.headers,
        )
        if act == "keyed":
            meta["mtlsgw/idempotencyKey"] = str(n)
        if self.modern:
            meta |= ENVELOPE
            headers += (("mcp-method", "tools/call"), ("mcp-name", tool))
        params = {"name": tool, "arguments": arguments, "_meta": meta}
        body = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
        return n, id, (headers, json.encode(body))

    async def call(self, act, backend=None):
        """The outcome: "answered", or a refusal's reason."""
        if self.http2 and self.http.task.done():
            raise ConnectionError("the gateway closed the connection")
        backend = backend or random.choice(self.person.backends)
        n, id, request = self.compose(act, backend)
        generation = self.site.generation
        async with asyncio.timeout(PATIENCE):
            _, body = await self.http.post(*request)
        owner = "everyone" if backend in SHARED else self.person.name
        outcome = self.read(body, id, f"{n} {self.person.name} {owner}")
        settled = generation == self.site.generation and generation % 2 == 0
        if act == "gated" and settled and self.site.gate_closed:
            self.ledger.must_not_run.add(n)
        if outcome not in ("answered", "outcome_unknown", *CUT_OFF):
            self.ledger.must_not_run.add(n)
        if not self._expected(outcome, act, gate_open=settled and not self.site.gate_closed):
            self.ledger.fail(Check.UNANSWERED, f"call {n} ({act}) got {body[:300]!r}")
        self.ledger.outcomes[outcome] += 1
        return outcome

    def read(self, body, id, note):
        events = [line[5:] for line in body.split(b"\n") if line.startswith(b"data:")]
        *notifications, last = map(json.decode, events or [body])
        result = last.get("result")
        refusal = result.get("_meta", {}) if result else last["error"].get("data", {})
        reason = refusal.get("mtlsgw/reason" if result else "reason")
        progress = {"progressToken": f"p{id}", "progress": 1, "message": note}
        if (
            last["id"] != id
            or any(each["params"] != progress for each in notifications)
            or (result and not reason and result["content"][0]["text"] != note)
        ):
            self.ledger.fail(Check.MISDELIVERED, f"call {note} got {body[:300]!r}")
        return reason or ("answered" if result else "error")

    def _expected(self, outcome, act, gate_open):
        if outcome in CUT_OFF:
            return self.person.revoking
        if act == "gated" and outcome == "argument_not_allowed":
            return not gate_open
        return outcome in HARD_TIMES or outcome == FORBIDDEN.get(act, "answered")

    async def keep_calling(self, going):
        """The gateway has no cause to drop a client that behaves, whatever the others do."""
        try:
            while going():
                if await self.call(random.choice(ACTS)) in HARD_TIMES:
                    await asyncio.sleep(0.2)
        except DROPPED as error:
            self.ledger.outcomes["dropped"] += 1
            if going() and not self.person.revoking:
                self.ledger.fail(Check.UNANSWERED, f"{self.person.name}: {error!r}")

    async def roll_call(self):
        """Each backend must come back. This also leaves the same children running each time."""
        for backend in self.person.backends:
            with suppress(*DROPPED):
                async with asyncio.timeout(PATIENCE):
                    while await self.call("echo", backend) != "answered":
                        await asyncio.sleep(0.2)
                continue
            self.ledger.fail(Check.UNANSWERED, f"{backend} never came back to {self.person.name}")
