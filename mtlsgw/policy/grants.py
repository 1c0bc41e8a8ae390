"""Decides which tools, resources and prompts a caller is granted.

Tools are granted by name or by tag. Resources and prompts are granted by backend, never by tag,
but a deny of their backend's tag covers them. A deny also matches by a backend's earlier names.

A caller has at least one grant: a certificate's, a token's, or both. Something is granted only if
every grant allows it and none denies it.

A tool's name is contested if several backends offer it. A bare name (one without `backend/`) in an
allow then matches none of them, so one backend cannot take over a grant meant for another.
"""

from collections.abc import Iterable
from functools import lru_cache

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.selectors import Selection, SelectorTarget, qualified, selections_of
from mtlsgw.policy.tool import Aliases, Tool
from mtlsgw.settings.backend import Backend
from pki.grant import Access, Kind, selector_as_text


class Grants:
    """One caller's grants, indexed for matching."""

    def __init__(self, caller: Caller) -> None:
        self._grants = selections_of(caller)
        self.denies = [selector for grant in caller.grants for selector in grant.deny]

    def decide(self, tool: Tool) -> tuple[bool, str]:
        """Return whether the tool is granted, and the reason in words for the operator."""
        if denied := self.denial(tool):
            return False, denied
        for_allow, allowing = _allow_target(tool), []
        for allow, _ in self._grants:
            if not (selector := allow.tool(for_allow)):
                return False, _why_not_allowed(tool)
            allowing.append(selector_as_text(selector))
        return bool(allowing), f"the grant allows {' and '.join(allowing)}"

    def denial(self, tool: Tool) -> str | None:
        """The deny that matches a tool, in words for the operator. None if none does."""
        for backend in (tool.backend, *tool.aliases.backends) if self.denies else ():
            names = deniable_names(backend, tool.settings.prefix, tool.aliases, tool.own_name)
            target = SelectorTarget(backend, tool.own_name, (tool.name, *names), tool.tags)
            for _, deny in self._grants:
                if selector := deny.tool(target):
                    former = "" if backend == tool.backend else f"; {tool.backend} was {backend}"
                    return f"the grant denies {selector_as_text(selector)}{former}"
        return None

    def cover(self, kind: Kind, backend: str, settings: Backend, aliases: Aliases) -> bool:
        """Whether all of a backend's resources, or all of its prompts, are granted."""
        return all(
            allow.whole(kind, backend)
            and not any(deny.whole(kind, name) for name in (backend, *aliases.backends))
            and not deny.has_tag(settings.tags)
            for allow, deny in self._grants
        )


@lru_cache(maxsize=4096)
def scoped_access(caller: Caller, tool: Tool) -> Access | None:
    """The ceiling that the caller's token sets for this tool, or None if it sets none.

    It is the union of the `access` of the scopes that match the tool. So a scope that permits
    writing to some tools does not permit writing to another scope's tools.
    """
    target = _allow_target(tool)
    ceiling = Access(0)
    for part in caller.token.parts if caller.token else ():
        if Selection(part.allow).tool(target):
            if part.access is None:
                return None
            ceiling |= part.access
    return ceiling


def may_reach(caller: Caller, backend: str, settings: Backend) -> bool:
    """Whether the grants could allow anything of a backend, judging by its settings alone.

    For use before the backend's tools are known. It ignores denies, so it authorizes no call.
    """
    prefixes, tags = (settings.prefix, qualified(backend, "")), settings.defined_tags()
    return all(allow.may_match(backend, prefixes, tags) for allow, _ in selections_of(caller))


def may_use(caller: Caller, backend: str, settings: Backend, aliases: Aliases) -> bool:
    """`may_reach`, unless all the backend's tools are denied and nothing else of it is granted."""
    if not may_reach(caller, backend, settings):
        return False
    grants = Grants(caller)
    any_tool = Tool(backend, settings, {"name": "*", "inputSchema": {}}, aliases=aliases)
    others = (
        grants.cover(kind, backend, settings, aliases) for kind in (Kind.RESOURCES, Kind.PROMPTS)
    )
    return not grants.denial(any_tool) or any(others)


def approves(
    approver: Caller,
    backend: str,
    own_name: str,
    shown_name: str,
    tags: Iterable[str],
    contested: bool = False,
) -> bool:
    """Whether the `approves` selectors of every one of the approver's grants match the tool."""
    target = SelectorTarget(backend, own_name, () if contested else (shown_name,), frozenset(tags))
    return all(Selection(grant.approves).tool(target) for grant in approver.grants)


def _allow_target(tool: Tool) -> SelectorTarget:
    """A bare allow matches only the name that clients see, and only if that is not contested."""
    names = () if tool.contested else (tool.name,)
    return SelectorTarget(tool.backend, tool.own_name, names, tool.tags)


def deniable_names(backend: str, prefix: str, aliases: Aliases, own_name: str) -> list[str]:
    """A bare deny matches the name with or without prefixes, so a collision cannot lift it."""
    prefixed = [each + own_name for each in {prefix, *aliases.prefixes}]
    return [own_name, *prefixed, *(qualified(backend, name) for name in prefixed)]


def _why_not_allowed(tool: Tool) -> str:
    if tool.contested:
        return (
            "several backends offer this name, so a bare grant of it matches none;"
            f" grant {tool.backend}/{tool.own_name}"
        )
    return "no selector of the grant matches it"
