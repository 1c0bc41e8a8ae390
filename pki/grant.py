"""Grants: what a certificate allows, as plain values, as JSON and as text for people.

pki.extension stores a grant in a certificate.
"""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pki.errors import UserError

DEFAULT_OID = "1.2.840.113556.1.8000.2554.7677.38771.5423.18726.33948.10468990.10113227.1"


class Access(enum.Flag):
    """The access classes of tools, in the order of their bits in the extension."""

    READ = 1
    WRITE = 2
    OPERATE = 4
    DESTRUCTIVE = 8


class Role(enum.Flag):
    """What the holder may do in the admin API and the console, in the order of their bits."""

    AUDITOR = 1
    ADMIN = 2


class Kind(enum.StrEnum):
    """What a selector names."""

    TOOL = "tool"
    TAG = "tag"
    RESOURCES = "resources"
    PROMPTS = "prompts"


@dataclass(frozen=True, slots=True)
class Selector:
    """A tool's name or pattern, a tag, or a backend whose resources or prompts are meant."""

    kind: Kind
    value: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """What one certificate allows. A match in `deny` overrides `allow`."""

    allow: tuple[Selector, ...] = ()
    deny: tuple[Selector, ...] = ()
    access: Access | None = None  # Only these classes. None: any class.
    attributes: tuple[tuple[str, str], ...] = ()
    gateways: tuple[str, ...] = ()  # Valid only at gateways of these names. Empty: at any.
    approves: tuple[Selector, ...] = ()  # Tools whose held calls the holder may decide.
    roles: Role = Role(0)  # noqa: RUF009


# Grants as text and as JSON

Flags = TypeVar("Flags", bound=enum.Flag)

PREFIXES = tuple(f"{kind}:" for kind in Kind)
KIND_LABELS = {
    Kind.TOOL: "Tools",
    Kind.TAG: "Tags",
    Kind.RESOURCES: "Resources",
    Kind.PROMPTS: "Prompts",
}


def parse_selector(text: str) -> Selector:
    """`tag:NAME`, `resources:BACKEND`, `prompts:BACKEND`, or else a tool."""
    if not text.startswith(PREFIXES):
        return Selector(Kind.TOOL, text)
    kind, _, value = text.partition(":")
    return Selector(Kind(kind), value.strip())


def selector_as_text(selector: Selector) -> str:
    """The inverse of `parse_selector`."""
    if selector.kind is Kind.TOOL and not selector.value.startswith(PREFIXES):
        return selector.value
    return f"{selector.kind}:{selector.value}"


def flag_names(flags: enum.Flag) -> list[str]:
    return [str(flag.name).lower() for flag in flags]


def parse_flags(kind: type[Flags], names: Iterable[str]) -> Flags:
    flags = kind(0)
    for name in names:
        if name.upper() not in kind.__members__:
            choices = ", ".join(flag_names(~kind(0)))
            raise UserError(f"unknown {kind.__name__.lower()} {name!r}; choose from {choices}")
        flags |= kind[name.upper()]
    return flags


def grant_as_json(grant: Grant) -> dict[str, Any]:
    return {
        "allow": [selector_as_text(selector) for selector in grant.allow],
        "deny": [selector_as_text(selector) for selector in grant.deny],
        "access": None if grant.access is None else flag_names(grant.access),
        "attributes": dict(grant.attributes),
        "gateways": list(grant.gateways),
        "approves": [selector_as_text(selector) for selector in grant.approves],
        "roles": flag_names(grant.roles),
    }


def grant_from_json(fields: Mapping[str, Any]) -> Grant:
    access = fields.get("access")
    return Grant(
        allow=tuple(map(parse_selector, fields.get("allow", ()))),
        deny=tuple(map(parse_selector, fields.get("deny", ()))),
        access=None if access is None else parse_flags(Access, access),
        attributes=tuple(fields.get("attributes", {}).items()),
        gateways=tuple(fields.get("gateways", ())),
        approves=tuple(map(parse_selector, fields.get("approves", ()))),
        roles=parse_flags(Role, fields.get("roles", ())),
    )


def grant_as_text(grant: Grant) -> str:
    return "; ".join(f"{label.lower()} {values}" for label, values in grant_as_lines(grant))


def grant_as_lines(grant: Grant) -> list[tuple[str, str]]:
    """A label and a text for each part that the grant has."""
    parts = {
        label: [selector.value for selector in grant.allow if selector.kind is kind]
        for kind, label in KIND_LABELS.items()
    }
    if not grant.allow:
        parts["Tools"] = ["none"]
    parts |= {
        "Denied": [selector_as_text(selector) for selector in grant.deny],
        "Access": [] if grant.access is None else flag_names(grant.access) or ["none"],
        "Attributes": [f"{name}={value}" for name, value in grant.attributes],
        "Gateways": list(grant.gateways),
        "Approves": [selector_as_text(selector) for selector in grant.approves],
        "Roles": flag_names(grant.roles),
    }
    return [(label, ", ".join(texts)) for label, texts in parts.items() if texts]
