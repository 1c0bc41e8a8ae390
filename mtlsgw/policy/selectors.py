"""Matches a grant's selectors against tools, resources and prompts.

A selector is a bare name (`search`), a qualified name that may have wildcards (`files/read_*`), a
tag (`tag:payments`), or all of a backend's resources or prompts (`resources:docs`).
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from mtlsgw.identity.caller import Caller
from pki.grant import Kind, Selector


def glob_matches(pattern: str, text: str) -> bool:
    """Whether `pattern` matches all of `text`. `*` is the only wildcard. Never backtracks."""
    if "*" not in pattern:
        return pattern == text
    head, *middle, tail = pattern.split("*")
    if not text.startswith(head):
        return False
    position = len(head)
    for part in middle:
        if (found := text.find(part, position)) < 0:
            return False
        position = found + len(part)
    return text.endswith(tail, position)


@dataclass(frozen=True, slots=True)
class SelectorTarget:
    """The facts about a tool that a selector can match."""

    backend: str
    own_name: str
    names: tuple[str, ...]  # The names that a bare selector may match.
    tags: Set[str]


class _ToolPatterns:
    """The qualified selectors for one backend. Only those whose start fits a name are tried."""

    def __init__(self, patterns: list[tuple[str, Selector]]) -> None:
        self._by_start: dict[str, list[tuple[int, str, Selector]]] = {}
        for place, (pattern, selector) in enumerate(patterns):
            start = pattern.partition("*")[0]
            self._by_start.setdefault(start, []).append((place, pattern, selector))
        self._lengths = set(map(len, self._by_start))

    def first_match(self, name: str) -> Selector | None:
        fitting = [each for n in self._lengths for each in self._by_start.get(name[:n], ())]
        for _, pattern, selector in sorted(fitting):
            if glob_matches(pattern, name):
                return selector
        return None


class Selection:
    """A list of selectors, indexed by kind."""

    def __init__(self, selectors: Iterable[Selector]) -> None:
        self._bare: dict[str, Selector] = {}
        self._tags: dict[str, Selector] = {}
        self._qualified: list[tuple[str, str, Selector]] = []
        self._whole: list[Selector] = []
        self._by_backend: dict[str, _ToolPatterns] = {}
        for selector in selectors:
            self._add(selector)

    def _add(self, selector: Selector) -> None:
        backend, slash, tool = selector.value.partition("/")
        if selector.kind is Kind.TAG:
            self._tags[selector.value] = selector
        elif selector.kind is not Kind.TOOL:
            self._whole.append(selector)
        elif slash:
            self._qualified.append((backend, tool, selector))
        else:
            self._bare[selector.value] = selector

    def tool(self, target: SelectorTarget) -> Selector | None:
        """A selector that matches the tool, or None."""
        for name in target.names:
            if name in self._bare:
                return self._bare[name]
        if tags := self._tags.keys() & target.tags:
            return self._tags[min(tags)]
        if target.backend not in self._by_backend:
            its = [(t, s) for b, t, s in self._qualified if glob_matches(b, target.backend)]
            self._by_backend[target.backend] = _ToolPatterns(its)
        return self._by_backend[target.backend].first_match(target.own_name)

    def whole(self, kind: Kind, backend: str) -> Selector | None:
        """A selector that matches all of a backend's resources or prompts, or None."""
        matching = (s for s in self._whole if s.kind is kind and glob_matches(s.value, backend))
        return next(matching, None)

    def has_tag(self, tags: Iterable[str]) -> bool:
        return not self._tags.keys().isdisjoint(tags)

    def may_match(self, backend: str, prefixes: tuple[str, ...], tags: Set[str]) -> bool:
        """Whether a selector could match anything of a backend with these prefixes and tags."""
        return (
            any(name.startswith(prefixes) for name in self._bare)
            or not tags.isdisjoint(self._tags)
            or any(glob_matches(pattern, backend) for pattern, _, _ in self._qualified)
            or any(glob_matches(selector.value, backend) for selector in self._whole)
        )


def qualified(backend: str, name: str) -> str:
    """The name that clients see for a tool or prompt if an earlier backend has its name."""
    return f"{backend}_{name}"


_compiled = WeakKeyDictionary[Caller, list[tuple[Selection, Selection]]]()


def selections_of(caller: Caller) -> list[tuple[Selection, Selection]]:
    """What each of a caller's grants allows and denies. It is kept for as long as the caller is."""
    if caller not in _compiled:
        _compiled[caller] = [(Selection(g.allow), Selection(g.deny)) for g in caller.grants]
    return _compiled[caller]
