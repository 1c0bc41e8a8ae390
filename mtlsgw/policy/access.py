"""Works out a call's access classes, and whether a person must approve the call."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mtlsgw.settings.rules import AccessName, Case, ToolRule
from pki.grant import Access, flag_names, parse_flags

EVERYTHING = ~Access(0)
HELD = Access.OPERATE | Access.DESTRUCTIVE  # These classes need approval by default.

# For each entry that matches a tool: the index of the first case that a call matches, or None.
Choice = tuple[int | None, ...]


class Consequence(NamedTuple):
    """How a call is classified."""

    access: Access | None  # Its access classes, or None if it is unclassified.
    needs: Access  # What every ceiling must permit: all classes, if it is unclassified.
    hold: bool  # Whether a person must approve it.


def classes(names: Iterable[AccessName]) -> Access:
    """The access classes with these names."""
    return parse_flags(Access, names)


def spell_access(access: Access | None) -> str:
    """Access classes as words for a message, such as "read, write"."""
    if access is None:
        return "unclassified"
    return ", ".join(flag_names(access)) or "nothing"


def hinted(annotations: Any) -> Access | None:
    """The access classes that a tool's own annotations claim, or None if they claim none.

    In MCP, a tool that writes is destructive unless it says otherwise.
    """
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
    """Classify a call by the entries that match its tool, and the case that it matched in each.

    A case replaces only its own entry's `access` and `approval`. The call has the classes of all
    entries together, so a case cannot lower what another entry set. `hint` counts only if no entry
    sets a class.

    The call is held if an entry or its case says `approval: always`. It is also held for a class in
    `HELD`, unless `approval: never` waives that: on an entry for the whole tool, on a case only for
    that entry's classes and the hint.
    """
    access, always, waived, has_held_class = Access(0), False, False, False
    hint_holds = bool(hint and hint & HELD)
    for rule, index in zip(rules, choice, strict=True):
        case = Case(when={}) if index is None else rule.cases[index]
        own, approval = classes(case.access or rule.access or ()), case.approval or rule.approval
        access |= own
        always |= approval == "always"
        waived |= rule.approval == "never"
        has_held_class |= bool(own & HELD) and approval != "never"
        hint_holds &= not own and approval != "never"
    known, has_held_class = access or hint, has_held_class or hint_holds
    return Consequence(known, known or EVERYTHING, always or (has_held_class and not waived))
