"""Rules for tools, as the operator writes them. docs/reference/policy.md describes each key."""

from pathlib import Path
from typing import Any, Literal

from mtlsgw.settings.units import Duration, Rate, Section

AccessName = Literal["read", "write", "operate", "destructive"]
Approval = Literal["always", "never"]


class Case(Section, frozen=True):
    """Settings for the calls whose arguments match `when`."""

    when: dict[str, dict[str, Any]]
    access: tuple[AccessName, ...] | None = None
    approval: Approval | None = None
    consequence: str | None = None
    reversible: bool | None = None


class ReadBack(Section, frozen=True):
    """A call to make after another one, to read the state that it left."""

    tool: str  # This backend's own name for it, or else the name that clients see.
    arguments: dict[str, Any] = {}  # noqa: RUF012
    timeout: Duration = Duration(30)


class Redact(Section, frozen=True):
    """What to remove from a tool's results: fields by name, and text by pattern."""

    fields: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()


class ToolRule(Section, frozen=True):
    """One entry under a backend's `tools`. Every entry that matches a tool applies to it."""

    disabled: bool = False  # Nobody sees or calls the tool.
    access: tuple[AccessName, ...] | None = None
    tags: tuple[str, ...] = ()
    rate: Rate | None = None
    arguments: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    cases: tuple[Case, ...] = ()
    approval: Approval | None = None
    consequence: str | None = None  # For the approver, as is `reversible`.
    reversible: bool | None = None
    dedupe: Duration | None = None
    read_back: ReadBack | None = None
    signed: bool = False
    redact: Redact | tuple[str, ...] = ()  # A plain list names fields.
    audit: tuple[str, ...] = ()
    relative_to: Path = Path()  # Where a relative `under` starts: by default, the file's folder.


class Flow(Section, frozen=True):
    """After a call to a tool tagged `after`, deny or hold those tagged `then` for `within`."""

    after: str
    then: str
    within: Duration
    action: Literal["deny", "hold"] = "deny"
