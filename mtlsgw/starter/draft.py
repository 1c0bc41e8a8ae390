"""Draft backends for a new configuration: their YAML, and the sandbox that each starts with."""

import math
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import yaml

from mtlsgw.sandbox import rules
from mtlsgw.sandbox.advice import propose
from mtlsgw.settings.backend import Backend
from pki.names import printable

# The bundled backend. -P keeps the working folder off the import path.
SAMPLE_COMMAND = [sys.executable, "-P", "-m", "mtlsgw.demo.backend"]
# The certificate attribute without which a backend that uses the importer's folders does not start.
FOLDERS_ATTRIBUTE = "imported_folders"


@dataclass
class BackendDraft:
    """A backend to write into a new gateway.yaml, with its secrets and notes for the operator."""

    name: str
    command: list[str] = field(default_factory=list)  # Empty: nothing could be carried over.
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    sandbox: dict[str, list[str]] | str = field(default_factory=dict)
    secrets: dict[str, str | None] = field(default_factory=dict)  # None: still to be set.
    notes: list[str] = field(default_factory=list)
    enabled: bool = True
    is_for_all: bool = False  # Its secrets, folders and data are everyone's, not each person's own.
    is_for_admin: bool = False
    shared: bool = False
    data_files: dict[str, Path] = field(default_factory=dict)  # To copy into the admin's home.
    inner_paths: list[str] = field(default_factory=list)  # Those within a list, JSON or a URL.
    tagged_tools: list[str] | None = None  # None: the tag is the backend's.
    disabled_tools: list[str] = field(default_factory=list)

    def disable(self, why: str) -> None:
        self.enabled = False
        self.notes.append(f"left commented out: {why}")

    def assume(self, what: str) -> None:
        if (note := f"assumed: {what}") not in self.notes:
            self.notes.append(note)

    def keep_for_admin(self, paths: list[str]) -> None:
        """Have it refuse every caller without the admin's attribute, whatever their grant."""
        self.is_for_admin = True
        self.env[FOLDERS_ATTRIBUTE.upper()] = f"{{{{cert:{FOLDERS_ATTRIBUTE}}}}}"
        self.notes.append(f"for the admin alone, since it uses {', '.join(paths)}")

    def add_secret(self, label: str, value: str | None) -> str:
        """Add a secret, and return its template.

        One that is for all is named BACKEND.LABEL. Backend names have no dot, so the secrets of two
        backends never share a name.
        """
        stem = (f"{self.name}." if self.is_for_all else "") + as_name(label).lower()
        name = unique(stem, [taken for taken, held in self.secrets.items() if held != value])
        self.secrets[name] = value
        return f"{{{{{'secret' if self.is_for_all else 'user-secret'}:{name}}}}}"

    def as_yaml(self) -> str:
        """Its notes as comments, then its entry for `backends`, commented out if disabled."""
        tags = [self.name]
        tools: dict[str, Any] = {name: {"tags": tags} for name in self.tagged_tools or ()}
        tools |= {name: {"disabled": True} for name in self.disabled_tools}
        members: dict[str, Any] = {"command": self.command, "shared": self.shared}
        members |= {"tags": self.tagged_tools is None and tags, "env": self.env, "cwd": self.cwd}
        members |= {"sandbox": self.sandbox, "tools": tools}
        entry = {self.name: {key: value for key, value in members.items() if value}}
        text = yaml.dump(entry, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
        margin = "  " if self.enabled else "#  "
        lines = [f"# {printable(note)}" for note in self.notes]
        return "".join(
            f"{line}\n" for line in [*lines, *(margin + each for each in text.splitlines())]
        )


def sample_draft() -> BackendDraft:
    """The bundled sample backend, for a gateway that imports no servers."""
    note = "four tools on made-up data; put your own servers in its place"
    return BackendDraft("sample", [*SAMPLE_COMMAND], notes=[note])


def as_name(text: str) -> str:
    """The text made into a valid backend name, with room for a suffix."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("_-")[:56] or "server"


def unique(name: str, taken: list[str]) -> str:
    """`name`, or else `name-2` and so on: the first that is not taken, ignoring case."""
    used = {other.lower() for other in taken}
    spellings = (name if n == 1 else f"{name}-{n}" for n in range(1, len(used) + 2))
    return next(spelling for spelling in spellings if spelling.lower() not in used)


class _Dumper(yaml.SafeDumper):
    """Lists on one line, and quotes around all but the plainest words."""

    def as_list(self, items: list[str]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)

    def as_text(self, text: str) -> yaml.Node:
        style = None if re.fullmatch(r"[\w./-]+", text, re.ASCII) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(list, _Dumper.as_list)
_Dumper.add_representer(str, _Dumper.as_text)

# The initial sandbox


def runs_container(command: list[str]) -> bool:
    return PurePath(command[0]).name in rules.ENGINES


def choose_sandboxes(drafts: list[BackendDraft]) -> None:
    """Give each draft a sandbox, or turn it off with a note where none can work."""
    cause = rules.why_unavailable()
    for draft in (draft for draft in drafts if draft.command):
        if runs_container(draft.command):
            _turn_off(draft, "it needs a container engine, so only its container confines it")
        elif cause:
            _turn_off(draft, f"{cause}. It can read the gateway's keys, so keep this to a trial")
        else:
            _propose_paths(draft)


def _turn_off(draft: BackendDraft, why: str) -> None:
    draft.sandbox = "off"
    draft.notes.append(f"has `sandbox: off`: {why}")


def _propose_paths(draft: BackendDraft) -> None:
    proposal = propose(Backend(command=(*draft.command, *draft.inner_paths), env=draft.env))
    wanted = {"read": list(proposal.read), "write": list(proposal.write)}
    if draft.cwd and draft.command[:2] == ["uv", "run"] and draft.cwd not in wanted["write"]:
        wanted["write"].append(draft.cwd)  # uv keeps the project's environment and lock file there.
    draft.sandbox = {right: paths for right, paths in wanted.items() if paths}
    for right, paths in draft.sandbox.items():
        draft.notes.append(
            f"its sandbox lets it {right} {', '.join(paths)}; remove what it should not"
        )
