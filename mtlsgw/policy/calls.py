"""Checks one call to a tool that the caller is granted: its arguments, then its access classes.

Whether the tool is granted is decided earlier, in `grants`. Checks that need the store, such as
rates and approvals, come later.
"""

from collections.abc import Mapping

import msgspec

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.access import Choice, Consequence, spell_access
from mtlsgw.policy.grants import scoped_access
from mtlsgw.policy.repair import Repaired
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import quoted
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Access

INPUT_SCHEMA = "the tool's own inputSchema"  # The detail of a refusal by it.


class CheckedCall(msgspec.Struct, frozen=True):
    """A call that passed `check_call`."""

    arguments: Json  # With defaults filled in. The backend must get these, not the originals.
    access: Access | None  # Its access classes, or None if it is unclassified.
    hold: bool  # Whether a person must approve it first.
    choice: Choice = ()  # The case that it matched in each entry. Empty if the tool has no cases.
    repaired: Repaired | None = None  # What was checked, if the client's own did not fit.


# Where the links in a call's paths lead, or else what `check_call` has said of it.
Prepared = Mapping[str, str] | CheckedCall | Refused


def finish_check(caller: Caller, tool: Tool, arguments: Json, prepared: Prepared) -> CheckedCall:
    """`check_call`, unless it has run already."""
    if isinstance(prepared, Refused):
        raise prepared
    if isinstance(prepared, CheckedCall):
        return prepared
    return check_call(caller, tool, arguments, prepared)


def check_call(
    caller: Caller, tool: Tool, arguments: Json, resolved: Mapping[str, str] | None = None
) -> CheckedCall:
    """Return the call as it may be sent, or raise Refused.

    `resolved` maps each path from `tool.paths(...)` to its real path, with symbolic links followed.
    A path that is missing from it counts as outside every folder.
    """
    # 1. Fill in defaults, and refuse undeclared arguments. The backend might take one of those
    #    as an alias of an argument that has a rule.
    rules = tool.rules_for(caller) if tool.has_rules else None
    if rules:
        arguments = rules.fill(arguments)
        if not tool.declared.issuperset(arguments):
            raise _undeclared(tool, arguments)
    # 2. The tool's own input schema.
    if not tool.validator.is_valid(arguments):
        raise _invalid(tool, arguments)
    # 3. The operator's argument rules.
    if rules:
        rules.enforce(arguments, resolved or {})
    # 4. Find the call's access classes, which may depend on its arguments.
    choice = rules.choose(arguments, resolved or {}) if rules and tool.has_cases else ()
    counts_as = tool.consequence(choice) if choice else tool.usual
    # 5. Every ceiling must permit those classes.
    if not within_ceilings(caller, tool, counts_as.needs):
        raise beyond_ceiling(caller, tool, counts_as)
    return CheckedCall(arguments, counts_as.access, counts_as.hold, choice)


def within_ceilings(caller: Caller, tool: Tool, needs: Access) -> bool:
    """Whether every grant, the token's scopes and the backend's `max_access` all permit `needs`.

    A ceiling of None permits everything.
    """
    for grant in caller.grants:
        if grant.access is not None and needs not in grant.access:
            return False
    if caller.token and (scoped := scoped_access(caller, tool)) is not None and needs not in scoped:
        return False
    return tool.ceiling is None or needs in tool.ceiling


def beyond_ceiling(caller: Caller, tool: Tool, counts_as: Consequence) -> Refused:
    """The refusal for a call that failed `within_ceilings`. It names the first ceiling exceeded."""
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


def _undeclared(tool: Tool, arguments: Json) -> Refused:
    name = next(name for name in arguments if name not in tool.declared)
    message = f"This tool has no argument {quoted(name)}. It takes {quoted(sorted(tool.declared))}."
    detail = "a tool with rules takes only the arguments that its schema declares"
    return Refused(Reason.ARGUMENT_NOT_ALLOWED, message, detail=detail)


def _invalid(tool: Tool, arguments: Json) -> Refused:
    error = tool.validator.describe_error(arguments)
    message = f"The arguments do not fit the tool's input schema. {error}."
    return Refused(Reason.INVALID_ARGUMENTS, message, detail=INPUT_SCHEMA)
