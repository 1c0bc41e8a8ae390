"""A gateway with one backend, a caller and an approver."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from pki.grant import Kind, Selector
from tests.support.gateway import eventually

KEY = "mtlsgw/idempotencyKey"
EVERY_TOOL = (Selector(Kind.TOOL, "*/*"),)
HELD = {"access": "destructive"}
ASKABLE = {"elicitation": {}}
YES = {"action": "accept", "content": {}}


class Scenario:
    def __init__(self, gateway):
        self.gateway = gateway
        self.threads = ThreadPoolExecutor(64)

    def open(self, tools=None, *options, wait="0s", approvals=None, backend=None, **settings):
        self._options = options
        self.gateway.start(
            backends=self._backends(tools or {}, backend),
            approvals={"wait": wait, **(approvals or {})},
            limits={"rate": "10000/s", **settings.pop("limits", {})},
            **settings,
        )
        return self.staff()

    def staff(self):
        self.alice = self.gateway.client("alice")
        self.boss = self.approver("boss")
        return self.alice

    def close(self):
        self.threads.shutdown(wait=False, cancel_futures=True)

    def _backends(self, tools, settings):
        return {"b": self.gateway.backend(*self._options, tools=tools, **settings or {})}

    def change(self, tools, backend=None, **settings):
        assert self.gateway.reload(backends=self._backends(tools, backend), **settings)

    def approver(self, name, approves=EVERY_TOOL, **granted):
        return self.gateway.client(name, approves=approves, **granted)

    def crash(self):
        self.gateway.stop(signal.SIGKILL)
        self.gateway.start()
        self.alice = self.gateway.connect(self.alice.identity)
        self.boss = self.gateway.connect(self.boss.identity)
        return self.alice

    def runs(self, tool=None):
        """What the backend was really asked."""
        return [m["params"] for m in self.gateway.received() if tool in (None, m["params"]["name"])]

    def pending(self, by=None):
        return (by or self.boss).http.get("/api/v1/approvals").json()

    def awaited(self):
        return eventually(self.pending)[0]["id"]

    def show(self, id, by=None):
        return (by or self.boss).http.post("/api/v1/approvals/show", json={"id": id}).json()

    def decide(self, id, approve=True, by=None, note=""):
        ruling = {"id": id, "approve": approve, "note": note}
        return (by or self.boss).http.post("/api/v1/approvals/decide", json=ruling).json()

    def approved(self, client, tool, **arguments):
        id = held(client.call(tool, **arguments))
        assert self.decide(id)["state"] == "approved"
        return id

    def meanwhile(self, client, tool, /, **arguments):
        return self.threads.submit(self.duplicate(client).call, tool, **arguments)

    def crowd(self, size, client, tool, /, **arguments):
        duplicates = [self.duplicate(client) for _ in range(size)]
        return [self.threads.submit(duplicate.call, tool, **arguments) for duplicate in duplicates]

    def hang_up_on(self, tool, meta=None, **arguments):
        """Send a call, and close the connection once the backend has it."""
        duplicate, before = self.duplicate(self.alice), len(self.runs())
        duplicate.http.timeout = httpx2.Timeout(30, read=1)
        with pytest.raises(httpx2.ReadTimeout):
            duplicate.call(tool, meta, **arguments)
        eventually(lambda: len(self.runs()) > before)
        duplicate.http.close()

    def duplicate(self, client):
        duplicate = client.duplicate()
        self.gateway.cleanup.callback(duplicate.http.close)
        return duplicate


def held(answer):
    assert answer.reason == "approval_required", answer
    return answer.result["_meta"]["mtlsgw/approval"]


def go_on(client, question, meta=None, **arguments):
    answers = dict.fromkeys(question.result["inputRequests"], YES)
    more = {"requestState": question.result["requestState"], "inputResponses": answers}
    return client.request("tools/call", {"name": "ask", "arguments": arguments, **more}, meta)


def reason(api_answer):
    return api_answer["error"]["data"]["reason"]


def replayed(answer):
    return answer.result.get("_meta", {}).get("mtlsgw/replayed", False)
