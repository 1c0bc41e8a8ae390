"""Grants at the CA: parsing one from options or a team file, and comparing two."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from pki import grant
from pki.errors import UserError
from pki.extension import ATTRIBUTE_NAME, check_delegate, check_grant
from pki.grant import Access, Grant, Kind, Role, Selector, flag_names, parse_flags

GRANT_WORDS = (
    "tools",
    "tags",
    "resources",
    "prompts",
    "deny",
    "access",
    "attr",
    "gateway",
    "approves",
    "role",
)
NEXT_ATTRIBUTE = re.compile(rf",\s*(?={ATTRIBUTE_NAME.pattern}\s*=)")
# Signs of a mistyped selector. Cmd.exe passes single quotes on, and pasted lists bring brackets and
# curly quotes.
TYPO = re.compile(r"[\s;'\"`\[\]{}\u2018-\u201f]|^tags?[:=]", re.IGNORECASE)


def parse_grant(
    words: Mapping[str, Sequence[str]], attributes: Iterable[tuple[str, str]] = ()
) -> Grant:
    """Build and check a grant. Raises UserError.

    `words` maps each of GRANT_WORDS to any number of texts, each of which may be a list with
    commas. `attributes` are added as they are.
    """
    items = {word: _items(word, words.get(word, ())) for word in GRANT_WORDS if word != "attr"}
    allow = [
        *items["tools"],
        *(f"{Kind.TAG}:{tag.removeprefix('tag:')}" for tag in items["tags"]),
        *(f"{Kind.RESOURCES}:{backend}" for backend in items["resources"]),
        *(f"{Kind.PROMPTS}:{backend}" for backend in items["prompts"]),
    ]
    parsed = Grant(
        allow=_selectors(allow),
        deny=_selectors(items["deny"]),
        access=parse_flags(Access, items["access"]) if items["access"] else None,
        attributes=(*_attributes(words.get("attr", ())), *attributes),
        gateways=tuple(items["gateway"]),
        approves=_selectors(items["approves"]),
        roles=parse_flags(Role, items["role"]),
    )
    check_grant(parsed)
    check_delegate(parsed)
    if not (parsed.allow or parsed.approves or parsed.roles):
        raise UserError("the grant allows nothing; give tools or tags, as in --tools a,b")
    return parsed


def _items(word: str, texts: Sequence[str]) -> list[str]:
    # An unset shell variable must not quietly drop a deny or a ceiling.
    if any(not text.strip(", \t") for text in texts):
        raise UserError(f"{word} is given but empty; give it a value or leave it out")
    items = (item.strip() for text in texts for item in text.split(","))
    return list(dict.fromkeys(filter(None, items)))


def _selectors(texts: Sequence[str]) -> tuple[Selector, ...]:
    selectors = [grant.parse_selector(text) for text in texts]
    for text, selector in zip(texts, selectors, strict=True):
        # A mistyped deny would match nothing, and so refuse nothing.
        if TYPO.search(selector.value) and not text.startswith("tool:"):
            raise UserError(
                f"{selector.value!r} looks like a typo; separate names with commas, leave out"
                " quotes and brackets, and write a tag as tag:NAME. A tool really named so is"
                " written tool:NAME"
            )
    return tuple(dict.fromkeys(selectors))


def _attributes(texts: Sequence[str]) -> tuple[tuple[str, str], ...]:
    pairs = []
    for pair in (pair for text in texts for pair in NEXT_ATTRIBUTE.split(text)):
        name, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"the attribute {pair!r} has no value; write it as in tenant=acme")
        pairs.append((name.strip(), value.strip()))
    return tuple(pairs)


# Comparing grants


def losses(old: Grant, new: Grant) -> list[str]:
    """Describe each thing that `old` allows and `new` does not.

    It is cautious: whatever it cannot show to be still allowed counts as lost.
    """
    lost = _uncovered(old.allow, new.allow)
    lost += [f"{text} (now denied)" for text in _uncovered(new.deny, old.deny)]
    lost += [f"approving {text}" for text in _uncovered(old.approves, new.approves)]
    lost += [f"role {name}" for name in flag_names(old.roles & ~new.roles)]
    lost += _access_lost(old.access, new.access)
    # A rule may use an attribute to restrict or to allow, so any difference counts.
    lost += [
        f"{name}={value}" for name, value in old.attributes if (name, value) not in new.attributes
    ]
    had = dict(old.attributes)
    lost += [f"calls without {name}={value}" for name, value in new.attributes if name not in had]
    if new.gateways:
        others = [name for name in old.gateways if name not in new.gateways]
        lost += [f"gateway {name}" for name in others] if old.gateways else ["other gateways"]
    return lost


def is_same(one: Grant, other: Grant) -> bool:
    """Whether the two grants allow the same."""
    return not losses(one, other) and not losses(other, one)


def _access_lost(old: Access | None, new: Access | None) -> list[str]:
    if new is None:
        return []
    if old is None:
        return ["access without a ceiling"]
    return [f"{name} access" for name in flag_names(old & ~new)]


def _uncovered(selectors: Iterable[Selector], by: tuple[Selector, ...]) -> list[str]:
    """The selectors, as text, that no selector in `by` equals or includes."""
    exact = set(by)
    patterns = [selector for selector in by if "*" in selector.value]
    return [
        grant.selector_as_text(selector)
        for selector in selectors
        if selector not in exact and not any(_covers(each, selector) for each in patterns)
    ]


def _covers(pattern: Selector, selector: Selector) -> bool:
    if pattern.kind is not Kind.TOOL:
        return selector.kind is pattern.kind  # Its only pattern is `*`.
    if pattern.value == "*/*":
        return selector.kind in (Kind.TOOL, Kind.TAG)
    if selector.kind is not Kind.TOOL or "/" not in selector.value:
        return False
    parts = zip(selector.value.split("/", 1), pattern.value.split("/", 1), strict=True)
    return all(fnmatchcase(text, _only_stars(glob)) for text, glob in parts)


def _only_stars(glob: str) -> str:
    """Escape the wildcards of fnmatch other than `*`."""
    return glob.replace("[", "[[]").replace("?", "[?]")
