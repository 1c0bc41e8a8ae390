"""The demo: start a throwaway gateway, call it as three people, and show its real answers."""

import json
import shlex
import signal
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

import trio
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from mtlsgw.client.failures import Failure
from mtlsgw.client.session import ClientSession, open_session
from mtlsgw.demo.gateway import GRANTS, TOOLS, DemoGateway
from mtlsgw.protocol.refusals import Reason
from mtlsgw.sandbox import rules

ANSWER_WIDTH = 45  # With it, a row fits 80 columns.
ARGUMENTS = {
    "web_search": {"query": "mutual TLS"},
    "summarization": {"text": "Sales rose in May. The rest is detail."},
    "database_query": {"sql": "SELECT name FROM customers"},
    "file_operations": {"operation": "list"},
}


@dataclass
class Tour:
    """The steps of the demo. Each raises UserError if the gateway does not answer as expected."""

    gateway: DemoGateway
    url: str
    console: Console

    async def show_lists(self) -> None:
        self.heading("Each certificate sees only its own tools")
        rows = []
        for name in GRANTS:
            async with open_session(self.gateway.target(name, self.url)) as session:
                listed = [tool["name"] for tool in await session.tools()]
            if sorted(listed) != sorted(GRANTS[name]):
                raise self.gateway.failure(f"{name} was shown {', '.join(listed) or 'no tools'}")
            rows.append([name, ", ".join(listed)])
        self.table(rows)

    async def show_calls(self) -> None:
        self.heading("Everyone calls every tool, listed or not")
        rows = []
        for name, granted in GRANTS.items():
            async with open_session(self.gateway.target(name, self.url)) as session:
                for tool in TOOLS:
                    refusal = None if tool in granted else Reason.TOOL_NOT_ALLOWED
                    rows.append([name, tool, await self.call(session, tool, refusal)])
        self.table(rows)

    async def show_revocation(self) -> None:
        self.heading("Bob is revoked while his connection is open")
        tool = "database_query"
        async with open_session(self.gateway.target("bob", self.url)) as session:
            before = await self.call(session, tool, None)
            self.gateway.authority.revoke("bob")
            after = await self.call(session, tool, Reason.REVOKED)
        revocation = ["CA", "revoke bob", "signs a new crl.pem; the gateway is not told"]
        self.table([["bob", tool, before], revocation, ["bob", tool, after]])

    async def show_audit(self) -> None:
        self.heading("The audit log has every decision; here, those on database_query")
        output = await self.gateway.output_of("audit", "show", "--tool", "database_query", "--json")
        self.table(_audit_row(json.loads(line)) for line in output.splitlines())
        verdict = await self.gateway.output_of("audit", "verify")
        self.table([[f"mtlsgw audit verify: {verdict.splitlines()[0]}"]])

    def suggest_commands(self) -> None:
        self.heading("The gateway stays up until Ctrl-C. In another terminal, try")
        for line in commands_to_try(self.gateway, self.url):
            self.console.print(f"  {line}", soft_wrap=True)

    async def call(self, session: ClientSession, tool: str, expected: Reason | None) -> Text:
        """Call a tool and describe the answer. `expected` is the refusal, or None for success."""
        try:
            result = await session.call(tool, ARGUMENTS[tool])
        except Failure as failure:
            if expected is None or failure.reason != expected:
                raise self.gateway.failure(f"{tool} failed: {failure}") from None
            return _refused(expected)
        answer = result["content"][0]["text"].replace("\n", "; ")
        if expected or result.get("isError"):
            raise self.gateway.failure(f"{tool} unexpectedly answered: {answer}")
        return Text.assemble(
            ("allowed  ", "green"), shorten(answer, ANSWER_WIDTH, placeholder=" ...")
        )

    def heading(self, text: str) -> None:
        self.console.print(f"\n{text}", style="bold")

    def table(self, rows: Iterable[Iterable[Any]]) -> None:
        table = Table.grid(padding=(0, 2))
        for row in rows:
            table.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in row))
        self.console.print(Padding.indent(table, 2))


def commands_to_try(gateway: DemoGateway, url: str) -> list[str]:
    search = shlex.quote(json.dumps(ARGUMENTS["web_search"]))
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    return [
        f"cd {shlex.quote(str(gateway.folder))}",
        f"export MTLSGW_URL={url}",
        "mtlsgw whoami --identity alice",
        f"mtlsgw call web_search {search} --identity alice",
        "mtlsgw-ca issue dave --tools database_query",
        "mtlsgw tools --identity dave",
        "mtlsgw-ca revoke dave",
        "mtlsgw audit show",
        "curl --http2 --cacert alice/ca.pem --cert alice/cert.pem --key alice/key.pem"
        f" -H 'content-type: application/json' -d {shlex.quote(json.dumps(request))} {url}",
    ]


def _refused(reason: str) -> Text:
    return Text.assemble(("refused  ", "red"), reason)


def _audit_row(row: dict[str, Any]) -> list[Any]:
    allowed = row["decision"] == "allowed"
    decision = Text("allowed", "green") if allowed else _refused(row["reason"])
    return [row["time"][11:19], row["identity"], decision, row.get("values", {}).get("sql", "")]


# Running the demo


async def run_demo(keep_serving: bool) -> None:
    """Run the demo. However it ends, its gateway is stopped and its folder is deleted."""
    try:
        async with trio.open_nursery() as tasks:
            await tasks.start(_cancel_on_signal, tasks.cancel_scope)
            with tempfile.TemporaryDirectory(prefix="mtlsgw-demo-") as folder:
                await _present(Path(folder), keep_serving)
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _cancel_on_signal(scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        task_status.started()
        async for _ in signals:
            scope.cancel()


async def _present(folder: Path, keep_serving: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    no_sandbox = rules.why_unavailable()
    gateway = DemoGateway.build(folder, sandboxed=no_sandbox is None)
    console.print("Made a throwaway CA, and certificates for Alice, Bob and Carol.")
    if no_sandbox:
        console.print(f"The backend runs with `sandbox: off`: {no_sandbox}.")
    async with gateway.serving() as (process, url):
        console.print(f"Started the gateway at {url}, with four sample tools.")
        tour = Tour(gateway, url, console)
        await tour.show_lists()
        await tour.show_calls()
        await tour.show_revocation()
        await tour.show_audit()
        if not keep_serving:
            console.print("\nTry it yourself: mtlsgw demo --serve. Set up your own: mtlsgw init")
            return
        tour.suggest_commands()
        if await process.wait():
            raise gateway.failure("the gateway stopped")
