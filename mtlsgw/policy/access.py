"""Classes of consequence: what a call counts as, and whether a person must approve it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mtlsgw.settings.rules import AccessName, Case, ToolRule
from pki.grant import Access, flag_names, parse_flags

EVERYTHING = ~Access(0)
HELD = Access.OPERATE | Access.DESTRUCTIVE

# For each entry that matches a tool: the index of the case that a call meets, if any.
Choice = tuple[int | None, ...]


class Consequence(NamedTuple):
    access: Access | None  # None: unclassified.
    needs: Access  # What a ceiling must hold.
    hold: bool


def classes(names: Iterable[AccessName]) -> Access:
    return parse_flags(Access, names)


def spell_access(access: Access | None) -> str:
    if access is None:
        return "unclassified"
    return ", ".join(flag_names(access)) or "nothing"


def hinted(annotations: Any) -> Access | None:
    """What a backend says of its own tool. In MCP, one that writes is destructive by default."""
    hints = annotations if isinstance(annotations, dict) else {}
    read_only, destructive = hints.get("readOnlyHint"), hints.get("destructiveHint")
    if read_only is True:
        return Access.READ
    if destructive is False:
        return Access.WRITE
    if read_only is False or destructive is True:
        return Access.WRITE | Access.DESTRUCTIVE
    return None


def consequence(rules: Sequence[ToolRule], choice: Choice, hint: Access | None) -> Consequence:
    """Each entry speaks for itself and the results unite, so a case lowers only its own entry."""
    access, always, waived, grave = Access(0), False, False, False
    for rule, index in zip(rules, choice, strict=True):
        case = Case(when={}) if index is None else rule.cases[index]
        own, approval = classes(case.access or rule.access or ()), case.approval or rule.approval
        access |= own
        always |= approval == "always"
        waived |= rule.approval == "never"
        grave |= bool(own & HELD) and approval != "never"
    known = access or hint
    return Consequence(known, known or EVERYTHING, always or (grave and not waived))
