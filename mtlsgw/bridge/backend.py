"""What a bridge file says about consequence, as the gateway's own tool rules."""

import base64
import re
import site
import sys
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

import mtlsgw
import pki
from mtlsgw.bridge.model import Agent, Escalation, Parameter, Route
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.rules import Case, ToolRule
from mtlsgw.settings.templates import references

# What a bridge finds in its environment.
#
# The gateway hands over the very bytes that its rules came from, rather than a path. So whatever
# happens to the file between reloads, a child that starts anew runs what was checked.

FILE_VARIABLE = "MTLSGW_BRIDGE"
LONGEST = 128_000  # Linux starts no program with a variable of 128 KiB.


def variable(source: str, name: str) -> str:
    """`{{secret:git-token}}` is in MTLSGW_SECRET_GIT_TOKEN."""
    return re.sub(r"[^A-Z0-9]", "_", f"mtlsgw_{source}_{name}".upper())


def pack(source: bytes) -> str:
    packed = base64.b64encode(zlib.compress(source)).decode()
    if len(packed) > LONGEST:
        raise ValueError("the file is too large for one bridge; split it into several")
    return packed


def unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))


# What a bridge file says about consequence, as the gateway's own tool rules.

HOLDING_TIER = 4


def rule_for(agent: Agent, route: Route) -> ToolRule:
    """A hold is `always`, which no other entry can waive."""
    rules = [rule for rule in agent.escalation_rules if covers(rule, route)]
    outright = [rule for rule in rules if not rule.tested]
    return ToolRule(
        access=route.access,
        # The gateway fills these in, so that rules and approvers see what will be sent.
        arguments={name: {"default": value} for name, value in route.tool.defaults().items()},
        approval="always" if outright or agent.runtime.trust_tier == HOLDING_TIER else None,
        consequence=_reasons(outright),
        cases=tuple(
            Case(when=when, approval="always", consequence=_reasons([*outright, rule]))
            for rule in rules
            for when in conditions(rule, route)
        ),
    )


def _reasons(rules: list[Escalation]) -> str | None:
    return " ".join(rule.reason.strip() for rule in rules if rule.reason) or None


def holds(rule: ToolRule) -> bool:
    return bool(rule.approval or rule.cases)


def covers(rule: Escalation, route: Route) -> bool:
    # In Heddle a tool with no `access` is a read, whatever its method.
    classes = (None, route.tool.access or "read", *route.access)
    return rule.access in classes and fnmatchcase(route.tool.name, rule.tool or "*")


def conditions(rule: Escalation, route: Route) -> Iterator[dict[str, dict[str, Any]]]:
    """Any one of them holds a call. Raises ValueError for one that cannot be tested."""
    tests = ((_above, rule.param_gt), (_equal, rule.param_eq), (_containing, rule.param_contains))
    for test, operands in tests:
        for name, operand in operands.items():
            if parameter := route.tool.parameters.get(name):
                try:
                    yield {name: test(parameter, operand)}
                except ValueError as error:
                    raise ValueError(f"{name} of {route.tool.name}: {error}") from None


def _above(parameter: Parameter, threshold: Any) -> dict[str, Any]:
    if parameter.kind not in ("integer", "number"):
        raise ValueError("param_gt compares numbers; give the parameter the type number")
    return {"exclusiveMinimum": threshold}


def _equal(parameter: Parameter, text: Any) -> dict[str, Any]:
    if parameter.kind == "string":
        return {"pattern": f"(?i)^{_literal(text)}$"}
    return {"const": parameter.typed(text)}


def _containing(parameter: Parameter, text: Any) -> dict[str, Any]:
    within = {"pattern": f"(?i){_literal(text)}"}
    if parameter.kind == "string":
        return within
    if parameter.kind == "array" and parameter.items in ("string", "str"):
        return {"contains": within}
    raise ValueError("param_contains searches a string, or an array with `items: string`")


def _literal(text: str) -> str:
    return re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", text)


# `bridge: FILE` as an ordinary backend: a command, an environment, a sandbox and tool rules.

# -P keeps the working folder, which the child can write to, off the import path.
COMMAND = (sys.executable, "-P", "-m", "mtlsgw.bridge")


@dataclass(frozen=True)
class Bridge:
    """A bridge file with no mistakes in it."""

    source: bytes
    agent: Agent
    notes: tuple[str, ...]  # What in it means nothing here.

    def rules(self) -> dict[str, ToolRule]:
        return {route.tool.name: rule_for(self.agent, route) for route in self.agent.routes()}

    def held(self) -> list[str]:
        return [name for name, rule in self.rules().items() if holds(rule)]


class Bridged(Backend, frozen=True):
    rules: dict[str, ToolRule] = {}  # noqa: RUF012  # The file's. `tools` are the operator's.

    def entries(self) -> Iterator[tuple[str, str, ToolRule]]:
        yield from ((f"bridge.{name}", name, rule) for name, rule in self.rules.items())
        yield from super().entries()


def as_backend(written: Backend, bridge: Bridge, stated: Collection[str]) -> Bridged:
    """`stated` are the keys that the operator wrote, such as sandbox.connect. Raises ValueError."""
    values = bridge.agent.outside_values()
    env = {variable(source, name): f"{{{{{source}:{name}}}}}" for source, name in values}
    if site.ENABLE_USER_SITE and Path(mtlsgw.__file__).is_relative_to(site.getuserbase()):
        env["PYTHONUSERBASE"] = site.getuserbase()  # The child's home is another.
    env |= written.env | {FILE_VARIABLE: pack(bridge.source)}
    changes: dict[str, Any] = {
        "bridge": None,
        "command": COMMAND,
        "env": env,
        "shared": written.shared if "shared" in stated else not _is_personal(env),
        "rules": bridge.rules(),
    }
    if written.sandbox != "off":
        changes["sandbox"] = _confined(written.sandbox, bridge.agent, "sandbox.connect" in stated)
    return Bridged(**asdict(written) | changes)


def _is_personal(env: dict[str, str]) -> bool:
    sources = {source for text in env.values() for source, _ in references(text)}
    return not sources <= {"secret", "home"}


def _confined(sandbox: Sandbox, agent: Agent, ports_stated: bool) -> Sandbox:
    code = (str(Path(package.__file__ or "").parent) for package in (mtlsgw, pki))
    connect = sandbox.connect if ports_stated else agent.ports()
    return replace(sandbox, read=(*sandbox.read, *code), connect=connect)
