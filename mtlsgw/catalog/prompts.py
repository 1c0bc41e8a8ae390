"""Checks a request for a prompt by the rules of its namesake: its backend's tool of the same name.

Such a prompt often does the tool's work, as `fetch` does.
"""

import msgspec

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.calls import CheckedCall, Prepared, beyond_ceiling, finish_check, within_ceilings
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import Json, encode


def check_prompt(
    caller: Caller, tool: Tool, prompt: Json, arguments: Json, prepared: Prepared
) -> CheckedCall:
    """Return the request as it may be sent, or raise Refused.

    If the tool has argument rules, the arguments must pass as a call to it. Otherwise a prompt that
    names an argument differently would escape them.
    """
    if not tool.has_rules:
        if not within_ceilings(caller, tool, tool.usual.needs):
            raise beyond_ceiling(caller, tool, tool.usual)
        return CheckedCall(arguments, tool.usual.access, tool.usual.hold)
    checked = finish_check(caller, tool, arguments, prepared)
    taken = arguments.keys() | {argument["name"] for argument in prompt.get("arguments", ())}
    as_text = {  # A prompt takes only strings.
        name: value if isinstance(value, str) else encode(value).decode()
        for name, value in checked.arguments.items()
        if name in taken
    }
    return msgspec.structs.replace(checked, arguments=as_text)
