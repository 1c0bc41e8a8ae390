"""Turning `bridge: FILE` into an ordinary backend: command, environment, sandbox and tool rules.

The child gets the file's content in an environment variable, not its path. So even if the file
changes between reloads, a restarted child runs what was checked, and what the rules came from.
"""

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
from mtlsgw.bridge.model import Agent, EscalationRule, Parameter, ToolRoute
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.rules import Case, ToolRule
from mtlsgw.settings.templates import references

FILE_VARIABLE = "MTLSGW_BRIDGE"
MAX_PACKED_LENGTH = 128_000  # Linux starts no program with a variable of 128 KiB.

HOLDING_TIER = 4  # At this trust tier, every call is held for approval.
# -P keeps the working folder, which the child can write to, off the import path.
COMMAND = (sys.executable, "-P", "-m", "mtlsgw.bridge")


@dataclass(frozen=True)
class Bridge:
    """A bridge file that has passed every check."""

    source: bytes
    agent: Agent
    notes: tuple[str, ...]  # Warnings about keys that have no effect.

    def rules(self) -> dict[str, ToolRule]:
        return {route.tool.name: rule_for(self.agent, route) for route in self.agent.routes()}

    def held(self) -> list[str]:
        """The tools for which the file holds some or all calls."""
        return [name for name, rule in self.rules().items() if holds(rule)]


class BridgeBackend(Backend, frozen=True):
    """A backend made from a bridge file. The file's rules apply as well as the operator's."""

    rules: dict[str, ToolRule] = {}  # noqa: RUF012  # The file's. `tools` are the operator's.
    origins: tuple[str, ...] = ()

    def urls(self) -> tuple[str, ...]:
        return self.origins

    def entries(self) -> Iterator[tuple[str, str, ToolRule]]:
        yield from ((f"bridge.{name}", name, rule) for name, rule in self.rules.items())
        yield from super().entries()


def as_backend(written: Backend, bridge: Bridge, written_keys: Collection[str]) -> BridgeBackend:
    """The backend that runs `bridge`, with the operator's settings from `written`.

    Unless they are among `written_keys`, `shared` and `sandbox.connect` follow from the bridge
    file. Raises ValueError if the file is too large.
    """
    values = bridge.agent.external_values()
    env = {variable(source, name): f"{{{{{source}:{name}}}}}" for source, name in values}
    if site.ENABLE_USER_SITE and Path(mtlsgw.__file__).is_relative_to(site.getuserbase()):
        env["PYTHONUSERBASE"] = site.getuserbase()  # The child has a different home.
    env |= written.env | {FILE_VARIABLE: pack(bridge.source)}
    changes: dict[str, Any] = {
        "bridge": None,
        "command": COMMAND,
        "env": env,
        "shared": written.shared if "shared" in written_keys else not _is_personal(env),
        "rules": bridge.rules(),
        "origins": tuple(f"{e.parts.scheme}://{e.parts.netloc}" for e in bridge.agent.http_bridge),
    }
    if written.sandbox != "off":
        changes["sandbox"] = _confined(
            written.sandbox, bridge.agent, "sandbox.connect" in written_keys
        )
    return BridgeBackend(**asdict(written) | changes)


def _is_personal(env: dict[str, str]) -> bool:
    sources = {source for text in env.values() for source, _ in references(text)}
    return not sources <= {"secret", "home"}


def _confined(sandbox: Sandbox, agent: Agent, has_ports: bool) -> Sandbox:
    code = (str(Path(package.__file__ or "").parent) for package in (mtlsgw, pki))
    connect = sandbox.connect if has_ports else agent.ports()
    return replace(sandbox, read=(*sandbox.read, *code), connect=connect)


# The child's environment


def variable(source: str, name: str) -> str:
    """The variable that holds a value: MTLSGW_SECRET_GIT_TOKEN for `{{secret:git-token}}`."""
    return re.sub(r"[^A-Z0-9]", "_", f"mtlsgw_{source}_{name}".upper())


def pack(source: bytes) -> str:
    """A bridge file's content as the value of FILE_VARIABLE. Raises ValueError if too large."""
    packed = base64.b64encode(zlib.compress(source)).decode()
    if len(packed) > MAX_PACKED_LENGTH:
        raise ValueError("the file is too large for one bridge; split it into several")
    return packed


def unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))


# Escalation rules as the gateway's tool rules


def rule_for(agent: Agent, route: ToolRoute) -> ToolRule:
    """The rule for one tool. Holds use `approval: always`, which no other rule can waive."""
    rules = [rule for rule in agent.escalation_rules if covers(rule, route)]
    unconditional = [rule for rule in rules if not rule.tested]
    return ToolRule(
        access=route.access,
        # The gateway fills these in, so that rules and approvers see what will be sent.
        arguments={name: {"default": value} for name, value in route.tool.defaults().items()},
        approval="always" if unconditional or agent.runtime.trust_tier == HOLDING_TIER else None,
        consequence=_reasons(unconditional),
        cases=tuple(
            Case(when=when, approval="always", consequence=_reasons([*unconditional, rule]))
            for rule in rules
            for when in conditions(rule, route)
        ),
    )


def _reasons(rules: list[EscalationRule]) -> str | None:
    return " ".join(rule.reason.strip() for rule in rules if rule.reason) or None


def holds(rule: ToolRule) -> bool:
    return bool(rule.approval or rule.cases)


def covers(rule: EscalationRule, route: ToolRoute) -> bool:
    """Whether an escalation rule applies to this tool, by its name and access class."""
    # In Heddle a tool with no `access` is a read, whatever its method.
    classes = (None, route.tool.access or "read", *route.access)
    return rule.access in classes and fnmatchcase(route.tool.name, rule.tool or "*")


def conditions(rule: EscalationRule, route: ToolRoute) -> Iterator[dict[str, dict[str, Any]]]:
    """The rule's tests on this tool, each as a case's `when`. Any one of them holds a call.

    Raises ValueError for a test that does not suit its parameter's type.
    """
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
