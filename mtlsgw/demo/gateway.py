"""The demo's throwaway CA and its gateway, which is a real `mtlsgw serve`."""

import json
import re
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import trio

from mtlsgw.client.target import Target
from mtlsgw.starter.draft import SAMPLE_COMMAND
from pki.authority import Authority
from pki.errors import UserError
from pki.grant import Grant, Kind, Selector

TOOLS = ("web_search", "summarization", "database_query", "file_operations")
GRANTS = {"alice": TOOLS[:2], "bob": TOOLS, "carol": ("summarization",)}

MTLSGW = (sys.executable, "-P", "-m", "mtlsgw")
START_SECONDS = 120
STOP_SECONDS = 30
CONFIG = """\
listen: 127.0.0.1:0
tls: {{cert: server/cert.pem, key: server/key.pem}}
trust: {{ca: ca/ca.pem, crl: ca/crl.pem}}
backends:
  sample:
    command: {command}
    shared: true
    sandbox: {sandbox}
    tools:
      database_query: {{audit: [sql]}}
"""


@dataclass(frozen=True)
class DemoGateway:
    """A folder with a CA, three identities and a configuration, and the gateway that uses it."""

    folder: Path
    authority: Authority

    @classmethod
    def build(cls, folder: Path, *, sandboxed: bool) -> Self:
        gateway = cls(folder, Authority.create(folder / "ca", name="mtlsgw demo CA"))
        gateway.authority.issue_server(["localhost", "127.0.0.1"], out=folder / "server")
        for name, tools in GRANTS.items():
            grant = Grant(allow=tuple(Selector(Kind.TOOL, tool) for tool in tools))
            gateway.authority.issue(name, grant, out=folder / name)
        command = json.dumps(SAMPLE_COMMAND, ensure_ascii=False)
        text = CONFIG.format(command=command, sandbox="{}" if sandboxed else "off")
        gateway.config.write_text(text, "utf-8")
        return gateway

    @property
    def config(self) -> Path:
        return self.folder / "gateway.yaml"

    @property
    def log(self) -> Path:
        return self.folder / "gateway.log"

    def target(self, name: str, url: str) -> Target:
        return Target.of(self.folder / name, url)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[tuple[trio.Process, str]]:
        """Run the gateway for the block. Yields its process and URL once it is listening."""
        with self.log.open("wb") as log:
            process = await trio.lowlevel.open_process(
                [*MTLSGW, "serve", "--config", self.config], stdin=subprocess.DEVNULL, stderr=log
            )
        try:
            yield process, await self._url(process)
        finally:
            process.terminate()
            with trio.move_on_after(STOP_SECONDS, shield=True):
                await process.wait()
            process.kill()

    async def output_of(self, *arguments: str) -> str:
        """Run an `mtlsgw` command on this configuration, and return what it prints."""
        command = [*MTLSGW, *arguments, "--config", str(self.config)]
        done = await trio.run_process(
            command, capture_stdout=True, capture_stderr=True, check=False
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace")
            raise UserError(f"`mtlsgw {' '.join(arguments)}` failed:\n{cause}")
        return done.stdout.decode()

    def failure(self, what: str) -> UserError:
        """An error that includes the end of the gateway's log, which is about to be deleted."""
        last_lines = self._logged().splitlines()[-20:]
        return UserError("\n  ".join([f"{what}. The gateway's log ends:", *last_lines]))

    async def _url(self, process: trio.Process) -> str:
        """Wait until the log names the URL. The system chooses the port, so it is not known."""
        with trio.move_on_after(START_SECONDS):
            while process.poll() is None:
                if ready := re.search(r"listening on (https://\S+/mcp)", self._logged()):
                    return ready[1]
                await trio.sleep(0.05)
        raise self.failure("the gateway did not start")

    def _logged(self) -> str:
        return self.log.read_text("utf-8", "replace")
