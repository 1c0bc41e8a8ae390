"""What a caller's grants allow by name. With several grants, every one must allow it."""

from collections.abc import Iterable
from functools import lru_cache

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.selectors import Selection, SelectorTarget, qualified
from mtlsgw.policy.tool import Tool
from mtlsgw.settings.backend import Backend
from pki.grant import Access, Kind, selector_as_text


class Grants:
    def __init__(self, caller: Caller) -> None:
        self._grants = [(Selection(g.allow), Selection(g.deny)) for g in caller.grants]

    def judge(self, tool: Tool) -> tuple[bool, str]:
        """Whether the tool is granted, and why, in words for the operator."""
        bare = () if tool.contested else (tool.name,)
        wanted = SelectorTarget(tool.backend, tool.own_name, bare, tool.tags)
        unwanted = SelectorTarget(tool.backend, tool.own_name, _every_name(tool), tool.tags)
        allowing = []
        for allow, deny in self._grants:
            if selector := deny.tool(unwanted):
                return False, f"the grant denies {selector_as_text(selector)}"
            if not (selector := allow.tool(wanted)):
                return False, _ungranted(tool)
            allowing.append(selector_as_text(selector))
        return bool(allowing), f"the grant allows {' and '.join(allowing)}"

    def cover(self, kind: Kind, backend: str) -> bool:
        """Whether a backend's resources, or its prompts, are granted."""
        return all(
            allow.whole(kind, backend) and not deny.whole(kind, backend)
            for allow, deny in self._grants
        )


@lru_cache(maxsize=4096)
def scoped_access(caller: Caller, tool: Tool) -> Access | None:
    """A token's ceiling for one tool: a scope's `access` goes only with that scope's tools."""
    target = SelectorTarget(
        tool.backend, tool.own_name, () if tool.contested else (tool.name,), tool.tags
    )
    ceiling = Access(0)
    for part in caller.token.parts if caller.token else ():
        if Selection(part.allow).tool(target):
            if part.access is None:
                return None
            ceiling |= part.access
    return ceiling


def _every_name(tool: Tool) -> tuple[str, ...]:
    """A deny must hold whatever the prefix, and whether or not names collide today."""
    prefixed = tool.settings.prefix + tool.own_name
    return tool.name, tool.own_name, prefixed, qualified(tool.backend, prefixed)


def _ungranted(tool: Tool) -> str:
    if tool.contested:
        return (
            "several backends offer this name, so a bare grant of it matches none;"
            f" grant {tool.backend}/{tool.own_name}"
        )
    return "no selector of the grant matches it"


def may_reach(caller: Caller, backend: str, settings: Backend) -> bool:
    """Whether the grants could match anything of a backend whose offer is not known."""
    prefixes, tags = (settings.prefix, qualified(backend, "")), settings.defined_tags()
    return all(Selection(g.allow).may_match(backend, prefixes, tags) for g in caller.grants)


def approves(
    approver: Caller,
    backend: str,
    own_name: str,
    shown_name: str,
    tags: Iterable[str],
    contested: bool = False,
) -> bool:
    target = SelectorTarget(backend, own_name, () if contested else (shown_name,), frozenset(tags))
    return all(Selection(grant.approves).tool(target) for grant in approver.grants)
