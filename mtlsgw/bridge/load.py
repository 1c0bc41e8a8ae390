"""Loading a bridge file, alone or for the backends that name one.

mtlsgw.bridge.model checks each section by itself. The checks here need the whole file. They give
errors, which stop the load, and warnings about keys that have no effect.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from mtlsgw.bridge.backend import Bridge, as_backend, conditions, covers, variable
from mtlsgw.bridge.model import SAFE_METHODS, Agent, BridgeFile, EscalationRule, ToolRoute
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.documents import DIALECT, ConfigError, parse_document, read_file
from mtlsgw.settings.model import Config
from mtlsgw.settings.templates import CREDENTIALS, SECRET_NAME, SECRET_SOURCES
from pki.yaml_tree import Mapping, Node, Sequence, read_tree

SOURCES = (*SECRET_SOURCES, *CREDENTIALS)
LOWEST_TIER = dict.fromkeys(SAFE_METHODS, 1) | {"POST": 2, "PUT": 2, "PATCH": 2, "DELETE": 3}
UNUSED_KEYS = {
    "model": "a bridge runs no model",
    "consumes": "a backend calls others through the gateway, with a certificate of its own",
    "triggers": "a tool runs only when it is called",
}


class KeyMessage(NamedTuple):
    """An error or a warning about one part of a bridge file."""

    keys: tuple[str | int, ...]  # The keys and list indexes that lead to it from `agent`.
    text: str


def load_bridge(path: Path) -> Bridge:
    return parse_bridge(path, read_file(path, "check the path"))


def parse_bridge(path: Path, source: bytes) -> Bridge:
    """Check a bridge file's content. Raises ConfigError."""
    agent = parse_document(path, source, BridgeFile).agent
    tree = read_tree(source, [], DIALECT)

    def located(messages: Iterator[KeyMessage]) -> list[str]:
        return [f"{_where(path, tree, 'agent', *keys)}: {text}" for keys, text in messages]

    if problems := located(find_errors(agent)):
        raise ConfigError(problems)
    return Bridge(source, agent, tuple(located(find_warnings(agent))))


def with_bridges(config: Config) -> Config:
    """The configuration with an ordinary backend in place of each `bridge:`.

    Raises ConfigError with the errors of all bridge files.
    """
    backends, tree = dict(config.settings.backends), read_tree(config.source, [], DIALECT)
    included: dict[str, bytes] = {}
    notes: list[str] = []
    problems: list[str] = []
    for name, written in config.settings.backends.items():
        if written.bridge is None:
            continue
        where = _where(config.path, tree, "backends", name)
        try:
            bridge = load_bridge(written.bridge)
            keys = _written_keys(_find(tree, "backends", name)[0])
            backends[name] = as_backend(written, bridge, keys)
        except ConfigError as error:
            problems += error.problems
        except ValueError as error:
            problems.append(f"{where}: {error}")
        else:
            included[f"backends.{name}.bridge"] = bridge.source
            notes += bridge.notes
            notes += [f"{where}: {text}" for text in _ineffective_waivers(written, bridge)]
    if problems:
        raise ConfigError(list(dict.fromkeys(problems)))
    settings = replace(config.settings, backends=backends)
    return Config(config.path, config.source, settings, included, tuple(dict.fromkeys(notes)))


def _ineffective_waivers(written: Backend, bridge: Bridge) -> Iterator[str]:
    """Warnings for each `approval: never` on a tool that the bridge file holds."""
    held = bridge.held()
    for pattern, rule in written.tools.items():
        if "never" in (rule.approval, *(case.approval for case in rule.cases)):
            for name in (name for name in held if fnmatchcase(name, pattern)):
                yield f"`approval: never` does not lift the bridge file's hold on {name}"


def _written_keys(node: Node, prefix: str = "") -> set[str]:
    """Every key under the node, in dotted form, such as sandbox.connect."""
    entries = node.entries if isinstance(node, Mapping) else {}
    inner = (_written_keys(entry.value, f"{prefix}{key}.") for key, entry in entries.items())
    return {prefix + key for key in entries}.union(*inner)


def _find(node: Node, *keys: str | int) -> tuple[Node, int]:
    """The node that the keys lead to, or the last one found on the way, and its line."""
    line = node.line
    for key in keys:
        if isinstance(node, Sequence) and isinstance(key, int):
            node = node.items[key]
            line = node.line
        elif isinstance(node, Mapping) and key in node.entries:
            line, node = node.entries[str(key)]
    return node, line


def _where(path: Path, tree: Node, *keys: str | int) -> str:
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    return f"{path}, line {_find(tree, *keys)[1]}: {name[1:]}"


# Checks on the whole file


def find_errors(agent: Agent) -> Iterator[KeyMessage]:
    routes = list(agent.routes())
    if not agent.http_bridge:
        yield KeyMessage((), "there is no http_bridge, and so no tool that a bridge could serve")
    yield from _repeats("exposes", [tool.name for tool in agent.exposes])
    yield from _repeats("http_bridge", [endpoint.tool_name for endpoint in agent.http_bridge])
    tools = {tool.name: tool for tool in agent.exposes}
    for index, endpoint in enumerate(agent.http_bridge):
        found = [f"{endpoint.tool_name!r} is not the name of a tool under exposes"]
        if tool := tools.get(endpoint.tool_name):
            route = ToolRoute(tool, endpoint)
            found = [*_beyond_tier(route, agent.runtime.trust_tier), *_unknown_placeholders(route)]
        yield from (KeyMessage(("http_bridge", index), text) for text in found)
    for index, rule in enumerate(agent.escalation_rules):
        for text in _ineffective_rule(rule, routes):
            yield KeyMessage(("escalation_rules", index), text)
    yield from _variable_clashes(agent.external_values())


def find_warnings(agent: Agent) -> Iterator[KeyMessage]:
    for key, why in UNUSED_KEYS.items():
        if getattr(agent, key) is not None:
            yield KeyMessage((key,), f"means nothing here: {why}")
    if agent.runtime.sandbox:
        why = "means nothing here: the gateway's sandbox applies"
        yield KeyMessage(("runtime", "sandbox"), why)
    if agent.runtime.env is not None:
        yield KeyMessage(("runtime", "env"), "means nothing here: a bridge runs no other program")
    if described := [i for i, tool in enumerate(agent.exposes) if tool.returns is not None]:
        why = "means nothing here, for any tool: a result is the API's reply"
        yield KeyMessage(("exposes", described[0], "returns"), why)
    for index, endpoint in enumerate(agent.http_bridge):
        if re.search(r"^\$?\.|\[[\d*]*\]", endpoint.response_path or ""):
            why = "is not read as JSONPath, so whole replies would be returned; write data.items.0"
            yield KeyMessage(("http_bridge", index, "response_path"), why)
    yield from _unused_parts(agent)


def _unused_parts(agent: Agent) -> Iterator[KeyMessage]:
    used = {endpoint.tool_name: endpoint.references() for endpoint in agent.http_bridge}
    for index, tool in enumerate(agent.exposes):
        if tool.name not in used:
            yield KeyMessage(("exposes", index), f"{tool.name} is left out: http_bridge lacks it")
            continue
        for name in (name for name in tool.parameters if (name, "") not in used[tool.name]):
            why = "is never sent: it is not in url, query_params, headers or body_template"
            yield KeyMessage(("exposes", index, "parameters", name), why)


def _repeats(key: str, names: list[str]) -> Iterator[KeyMessage]:
    first: dict[str, int] = {}
    for index, name in enumerate(names):
        if first.setdefault(name, index) != index:
            yield KeyMessage((key, index), f"{name!r} is here twice; keep one")


def _beyond_tier(route: ToolRoute, tier: int) -> Iterator[str]:
    name, access, method = route.tool.name, route.tool.access, route.endpoint.method
    if tier < LOWEST_TIER[method]:
        yield f"{method} needs trust_tier {LOWEST_TIER[method]} or above, and this file has {tier}"
    elif tier == 1 and access not in (None, "read"):
        yield f"{name} has `access: {access}`, and trust_tier 1 only reads; raise the tier"
    if access == "read" and method not in (*SAFE_METHODS, "POST"):
        yield f"{name} has `access: read`, but {method} changes things; write `access: write`"


def _unknown_placeholders(route: ToolRoute) -> Iterator[str]:
    for source, name in sorted(route.endpoint.references()):
        if not name and source not in route.tool.parameters:
            yield f"{route.tool.name} has no parameter {source!r}; declare it, or remove its use"
        elif name and (source not in SOURCES or not re.fullmatch(SECRET_NAME, name)):
            known = ", ".join(f"{{{{{each}:NAME}}}}" for each in SOURCES)
            yield f"{{{{{source}:{name}}}}} is not a placeholder; there are {known}"


def _ineffective_rule(rule: EscalationRule, routes: list[ToolRoute]) -> Iterator[str]:
    """Errors for an escalation rule that could never hold a call. Its author relies on it."""
    covered = [route for route in routes if covers(rule, route)]
    if not (rule.tool or rule.access or rule.tested):
        yield f"{rule.name} says nothing of which calls to hold; give it a tool, such as '*'"
    elif not covered:
        yield f"{rule.name} matches no tool that is served; correct it, or remove it"
    for name in rule.tested if covered else ():
        if not any(name in route.tool.parameters for route in covered):
            yield f"{rule.name} tests {name!r}, which none of its tools has"
    for route in covered:
        try:
            list(conditions(rule, route))
        except ValueError as error:
            yield f"{rule.name} cannot test {error}"


def _variable_clashes(values: list[tuple[str, str]]) -> Iterator[KeyMessage]:
    """Errors for different names that would share one environment variable."""
    first: dict[str, str] = {}
    for source, name in values:
        if (other := first.setdefault(variable(source, name), name)) != name:
            text = f"the names {other} and {name} differ only in case or punctuation; rename one"
            yield KeyMessage(("http_bridge",), text)
