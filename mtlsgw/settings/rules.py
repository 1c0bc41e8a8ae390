"""Rules for tools, as the operator writes them."""

from pathlib import Path
from typing import Any, Literal

from mtlsgw.settings.units import Duration, Rate, Section

AccessName = Literal["read", "write", "operate", "destructive"]
Approval = Literal["always", "never"]


class Case(Section, frozen=True):
    when: dict[str, dict[str, Any]]
    access: tuple[AccessName, ...] | None = None
    approval: Approval | None = None
    consequence: str | None = None
    reversible: bool | None = None


class ReadBack(Section, frozen=True):
    tool: str  # This backend's own name for it, or else the name that clients see.
    arguments: dict[str, Any] = {}  # noqa: RUF012
    timeout: Duration = Duration(30)


class Redact(Section, frozen=True):
    fields: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()


class ToolRule(Section, frozen=True):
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
    after: str
    then: str
    within: Duration
    action: Literal["deny", "hold"] = "deny"
