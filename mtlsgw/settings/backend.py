"""The settings of one backend: its command, its sandbox and the rules for its tools."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from mtlsgw.settings.hosts import DEFAULT, MOST_PORTS, parse_host
from mtlsgw.settings.rules import AccessName, ToolRule
from mtlsgw.settings.templates import CREDENTIALS, SECRET_NAME, SECRET_SOURCES, references
from mtlsgw.settings.units import GIB, MIB, Duration, Section, Size

Port = Annotated[int, Meta(ge=1, le=65535)]
McpVersion = Literal["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"]


class Sandbox(Section, frozen=True):
    """What a backend's process may use: paths and hosts beyond the default ones, and resources."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    network: Literal["filtered", "open"] = "filtered"
    hosts: tuple[str, ...] | None = None  # None: the public web, and the hosts in its settings.
    connect: tuple[Port, ...] | None = None  # TCP ports.
    # If the kernel cannot restrict Unix sockets by path, allow all of them instead of none.
    unix_sockets: bool = False
    home_size: Size = Size(4 * GIB)  # For each home, with its child's temporary files.
    # For each child, with all that it starts. Chromium with one page takes under an eighth.
    memory: Size = Size(4 * GIB)
    processes: Annotated[int, Meta(ge=8, le=2**21)] = 1024  # Threads count too.

    def __post_init__(self) -> None:
        if self.home_size < MIB:
            raise ValueError("home_size is under 1MiB; write one such as 10GiB")
        if self.memory < 32 * MIB:
            raise ValueError("memory is under 32MiB, which no server fits; write one such as 8GiB")
        if self.hosts is not None and self.network == "open":
            raise ValueError("`network: open` allows every host; remove it, or remove hosts")
        ports = {parse_host(entry).port for entry in self.hosts or () if entry != DEFAULT}
        if self.network != "open" and len(ports.union(self.connect or ())) > MOST_PORTS:
            raise ValueError(f"it names over {MOST_PORTS} ports; use `network: open`, with connect")


class Backend(Section, frozen=True):
    """One entry under `backends`.

    Its strings may hold templates, so relative paths in them are resolved only at launch.
    """

    command: tuple[str, ...] = ()
    bridge: Path | None = None  # Loading replaces it with a command; see mtlsgw.bridge.backend.
    install: Literal["once", "off"] = "once"  # For a command that begins with npx or uvx.
    shared: bool = False
    prefix: str = ""
    env: dict[str, str] = {}  # noqa: RUF012
    cwd: str | None = None
    tags: tuple[str, ...] = ()
    timeout: Duration | None = None  # None: limits.call.
    sandbox: Sandbox | Literal["off"] = Sandbox()
    allow_roots: bool = False
    protocol: McpVersion | None = None  # None: its first caller's, if it speaks that.
    trust_annotations: bool = False
    max_access: tuple[AccessName, ...] | None = None
    tools: dict[str, ToolRule] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.bridge and self.command:
            raise ValueError("it has both a command and a bridge; keep one")
        if not self.bridge and not (self.command and self.command[0].strip()):
            raise ValueError("'command' is missing or empty; write it as in [mcp-server-time]")
        if self.timeout is not None and self.timeout <= 0:
            raise ValueError("timeout is zero, so no call could finish; write one such as 1h")
        for name in self.env:
            if not re.fullmatch(r"[^=\0]+", name):
                raise ValueError(f"{name!r} cannot name an environment variable")
        for where, text in self.templates():
            self._check_template(where, text)

    def entries(self) -> Iterator[tuple[str, str, ToolRule]]:
        """Each tool rule, as (its key in the file, the pattern of tool names, the rule)."""
        return ((f"tools.{pattern}", pattern, rule) for pattern, rule in self.tools.items())

    def urls(self) -> tuple[str, ...]:
        """The URLs that it calls, if all of them are known, as a bridge's are."""
        return ()

    def defined_tags(self) -> frozenset[str]:
        """Every tag of the backend, or of any of its tools."""
        return frozenset(self.tags).union(*(rule.tags for rule in self.tools.values()))

    def templates(self) -> list[tuple[str, str]]:
        """Each text that is expanded at launch, as (its key in the file, the text)."""
        texts = [("command", word) for word in self.command]
        texts += [("env", value) for value in self.env.values()]
        texts += [("cwd", self.cwd)] if self.cwd is not None else []
        if self.sandbox != "off":
            texts += [("sandbox", path) for path in (*self.sandbox.read, *self.sandbox.write)]
        return texts

    def uses(self, source: str) -> list[str]:
        """The names that its templates take from a source, such as "user-secret"."""
        found = (pair for _, text in self.templates() for pair in references(text))
        return sorted({name for origin, name in found if origin == source})

    @property
    def is_personal(self) -> bool:
        """Whether a child is given values of its caller's: attributes, claims or secrets."""
        return any(self.uses(source) for source in (*CREDENTIALS, "user-secret"))

    def _check_template(self, where: str, text: str) -> None:
        if "\0" in text:
            raise ValueError(f"{where} holds a NUL character; remove it")
        if where in ("cwd", "sandbox") and not text.strip():
            raise ValueError(f"{where} holds an empty path; name a folder, or remove it")
        for source, name in references(text):
            if error := self._placeholder_error(where, source, name):
                shown = f"{source}:{name}" if name else source
                raise ValueError(f"{{{{{shown}}}}} in {where} {error}")

    def _placeholder_error(self, where: str, source: str, name: str) -> str | None:
        if source not in ((*CREDENTIALS, *SECRET_SOURCES) if name else ("home",)):
            return (
                "is not a template; there are {{home}}, {{cert:NAME}}, {{token:CLAIM}},"
                " {{secret:NAME}} and {{user-secret:NAME}}"
            )
        if source in SECRET_SOURCES and where != "env":
            return "would show the secret to every process on this host; pass it in env"
        if source in SECRET_SOURCES and not re.fullmatch(SECRET_NAME, name):
            return "cannot name a secret; use letters, digits, '.', '_' and '-'"
        if self.shared and source in (*CREDENTIALS, "user-secret"):
            return "is one caller's, but a shared child serves them all; remove `shared: true`"
        return None
