"""A summary of a bridge file, for `mtlsgw bridge --list` and `--json`."""

from collections.abc import Iterator
from typing import Any

from mtlsgw.bridge.backend import Bridge
from mtlsgw.bridge.model import ToolRoute
from mtlsgw.policy.access import HELD, classes
from mtlsgw.settings.rules import ToolRule


def describe(bridge: Bridge) -> dict[str, Any]:
    """The file's tools, the values and ports that it needs, and its warnings, as JSON."""
    agent, rules = bridge.agent, bridge.rules()
    return {
        "name": agent.name,
        "tools": [_tool(route, rules[route.tool.name]) for route in agent.routes()],
        "needs": [f"{source}:{name}" for source, name in agent.external_values()],
        "ports": agent.ports(),
        "warnings": list(bridge.notes),
    }


def _tool(route: ToolRoute, rule: ToolRule) -> dict[str, Any]:
    return {
        "name": route.tool.name,
        "access": list(route.access),
        "held": _held(route, rule),
        "method": route.endpoint.method,
        "url": route.endpoint.url,
        "inputSchema": route.tool.input_schema(),
    }


def _held(route: ToolRoute, rule: ToolRule) -> str | None:
    if rule.approval or classes(route.access) & HELD:
        return "always"
    return "sometimes" if rule.cases else None


def needing_approval(bridge: Bridge) -> list[str]:
    """The tools that the file holds, by a rule or by the `access` that it gives them.

    A DELETE with no `access` is not among them, although the gateway would hold it.
    """
    tools = (route.tool for route in bridge.agent.routes())
    by_class = [tool.name for tool in tools if tool.access and classes([tool.access]) & HELD]
    return list(dict.fromkeys([*bridge.held(), *by_class]))


def lines(bridge: Bridge) -> Iterator[str]:
    """The summary as text."""
    facts = describe(bridge)
    for tool in facts["tools"]:
        kind = ", ".join(tool["access"] + ([f"{tool['held']} held"] if tool["held"] else []))
        yield f"{tool['name']} ({kind}): {tool['method']} {tool['url']}"
    if facts["needs"]:
        yield f"needs: {', '.join(facts['needs'])}"
