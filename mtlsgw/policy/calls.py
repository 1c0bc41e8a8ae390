"""The decision on one call to a tool that the caller's view has found."""

from collections.abc import Mapping

import msgspec

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.access import Choice, Consequence, spell_access
from mtlsgw.policy.grants import scoped_access
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import quoted
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Access


class CheckedCall(msgspec.Struct, frozen=True):
    arguments: Json  # With defaults filled in: what is forwarded.
    access: Access | None  # None: unclassified.
    hold: bool  # A person must approve it first.
    choice: Choice = ()  # The cases that it meets.


def check_call(
    caller: Caller, tool: Tool, arguments: Json, resolved: Mapping[str, str] | None = None
) -> CheckedCall:
    """`resolved` maps each of `tool.paths(...)` to where it leads. Raises Refused."""
    counts_as = tool.usual
    choice: Choice = ()
    if tool.has_rules:
        rules = tool.rules_for(caller)
        arguments = rules.fill(arguments)
        # An undeclared argument could be an alias that overrides one with a rule.
        if not tool.declared.issuperset(arguments):
            raise _undeclared(tool, arguments)
        _validate(tool, arguments)
        rules.enforce(arguments, resolved or {})
        if tool.has_cases:
            choice = rules.choose(arguments, resolved or {})
            counts_as = tool.consequence(choice)
    else:
        _validate(tool, arguments)
    if not within_ceilings(caller, tool, counts_as.needs):
        raise beyond_ceiling(caller, tool, counts_as)
    return CheckedCall(arguments, counts_as.access, counts_as.hold, choice)


def _validate(tool: Tool, arguments: Json) -> None:
    if not tool.validator.is_valid(arguments):
        fault = tool.validator.complaint(arguments)
        message = f"The arguments do not fit the tool's input schema. {fault}."
        raise Refused(Reason.INVALID_ARGUMENTS, message, detail="the tool's own inputSchema")


def _undeclared(tool: Tool, arguments: Json) -> Refused:
    name = next(name for name in arguments if name not in tool.declared)
    message = f"This tool has no argument {quoted(name)}. It takes {quoted(sorted(tool.declared))}."
    detail = "a tool with rules takes only the arguments that its schema declares"
    return Refused(Reason.ARGUMENT_NOT_ALLOWED, message, detail=detail)


def within_ceilings(caller: Caller, tool: Tool, needs: Access) -> bool:
    for grant in caller.grants:
        if grant.access is not None and needs not in grant.access:
            return False
    if caller.token and (scoped := scoped_access(caller, tool)) is not None and needs not in scoped:
        return False
    return tool.ceiling is None or needs in tool.ceiling


def beyond_ceiling(caller: Caller, tool: Tool, counts_as: Consequence) -> Refused:
    ceilings = [(grant.access, "the grant's access") for grant in caller.grants]
    if caller.token:
        ceilings.insert(0, (scoped_access(caller, tool), "the access of the token's scopes"))
    ceilings.append((tool.ceiling, f"backends.{tool.backend}.max_access"))
    ceiling, source = next(c for c in ceilings if c[0] is not None and counts_as.needs not in c[0])
    kind = spell_access(counts_as.access) if counts_as.access else "unclassified (every class)"
    message = (
        f"This call to {quoted(tool.name)} counts as {kind},"
        f" and your access is limited to {spell_access(ceiling)}."
    )
    return Refused(Reason.ACCESS_NOT_ALLOWED, message, detail=source)
