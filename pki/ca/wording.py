"""A grant as an operator writes it, in options or in a team's file."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pki.errors import UserError
from pki.extension import ATTRIBUTE_NAME, check_delegate, check_grant
from pki.grant import Access, Grant, Kind, Role, Selector, parse_flags, parse_selector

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
# Cmd.exe passes single quotes on, and pasted lists bring brackets and typographic quotes.
SLIP = re.compile(r"[\s;'\"`\[\]{}\u2018-\u201f]|^tags?[:=]", re.IGNORECASE)


def parse_grant(
    words: Mapping[str, Sequence[str]], attributes: Iterable[tuple[str, str]] = ()
) -> Grant:
    """Each of GRANT_WORDS has any number of texts, and each text may be a list with commas."""
    items = {word: _items(word, words.get(word, ())) for word in GRANT_WORDS if word != "attr"}
    allow = [
        *items["tools"],
        *(f"{Kind.TAG}:{tag.removeprefix('tag:')}" for tag in items["tags"]),
        *(f"{Kind.RESOURCES}:{backend}" for backend in items["resources"]),
        *(f"{Kind.PROMPTS}:{backend}" for backend in items["prompts"]),
    ]
    grant = Grant(
        allow=_selectors(allow),
        deny=_selectors(items["deny"]),
        access=parse_flags(Access, items["access"]) if items["access"] else None,
        attributes=(*_attributes(words.get("attr", ())), *attributes),
        gateways=tuple(items["gateway"]),
        approves=_selectors(items["approves"]),
        roles=parse_flags(Role, items["role"]),
    )
    check_grant(grant)
    check_delegate(grant)
    if not (grant.allow or grant.approves or grant.roles):
        raise UserError("the grant allows nothing; give tools or tags, as in --tools a,b")
    return grant


def _items(word: str, texts: Sequence[str]) -> list[str]:
    # An unset shell variable must not quietly drop a deny or a ceiling.
    if any(not text.strip(", \t") for text in texts):
        raise UserError(f"{word} is given but empty; give it a value or leave it out")
    items = (item.strip() for text in texts for item in text.split(","))
    return list(dict.fromkeys(filter(None, items)))


def _selectors(texts: Sequence[str]) -> tuple[Selector, ...]:
    selectors = [parse_selector(text) for text in texts]
    for text, selector in zip(texts, selectors, strict=True):
        # As a deny, a slip would match nothing and so refuse nothing.
        if SLIP.search(selector.value) and not text.startswith("tool:"):
            raise UserError(
                f"{selector.value!r} looks like a slip; separate names with commas, leave out"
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
