"""Describes the rules behind a decision, for `mtlsgw explain`. Nothing here decides anything."""

from collections.abc import Iterator

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.access import classes, spell_access
from mtlsgw.policy.arguments import Resolved
from mtlsgw.policy.calls import CheckedCall
from mtlsgw.policy.redact import redactions
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import quoted
from mtlsgw.protocol.messages import Json
from mtlsgw.settings.rules import Flow, ToolRule

Fact = tuple[str, str]  # A label and its text: one row of the output.


def about_tool(tool: Tool, flows: tuple[Flow, ...]) -> Iterator[Fact]:
    """What the configuration says about a tool: its tags, ceiling, entries and flows."""
    yield "Tool", f"{tool.backend}/{tool.own_name}"
    if tool.tags:
        yield "Tags", ", ".join(sorted(tool.tags))
    if tool.hint and not any(rule.access for rule in tool.rules):
        yield "Hints", f"the backend's own, which are trusted, say {spell_access(tool.hint)}"
    if tool.ceiling is not None:
        yield "Ceiling", f"backends.{tool.backend}.max_access: {spell_access(tool.ceiling)}"
    for source, rule in tool.entries.items():
        yield "Entry", f"{source}: {'; '.join(_describe_entry(rule)) or 'no rules'}"
    for index, flow in enumerate(flows):
        if flow.after in tool.tags or flow.then in tool.tags:
            terms = f"after {flow.after}, {flow.action} {flow.then} for {flow.within:g}s"
            yield "Flow", f"flows[{index}]: {terms}"


def about_checked_call(sent: Json, verdict: CheckedCall) -> Iterator[Fact]:
    """The access classes of an allowed call, and what was filled in or converted."""
    yield "Class", spell_access(verdict.access)
    if filled := {name: value for name, value in verdict.arguments.items() if name not in sent}:
        yield "Defaults", quoted(filled)
    if changed := {n: v for n, v in verdict.arguments.items() if n in sent and v != sent[n]}:
        yield "Repaired", quoted(changed)


def about_call(caller: Caller, tool: Tool, sent: Json, resolved: Resolved) -> Iterator[Fact]:
    """The symbolic links in a call's paths, and the case that it matches in each entry."""
    yield from (("Link", f"{path} leads to {to}") for path, to in resolved.items() if path != to)
    rules = tool.rules_for(caller)
    choice = rules.choose(rules.fill(sent), resolved)
    for (source, rule), index in zip(tool.entries.items(), choice, strict=True):
        if index is not None:
            yield "Case", f"{source}.cases[{index}]: {quoted(rule.cases[index].when)}"
        elif rule.cases:
            yield "Case", f"{source}.cases: none matches"


def _describe_entry(rule: ToolRule) -> Iterator[str]:
    if rule.disabled:
        yield "disabled"
    if rule.access:
        yield f"access {spell_access(classes(rule.access))}"
    if rule.approval:
        yield f"approval {rule.approval}"
    if rule.rate:
        yield f"rate {rule.rate.count} in {rule.rate.seconds:g}s"
    if rule.dedupe:
        yield f"dedupe {rule.dedupe:g}s"
    if rule.read_back:
        yield f"read back with {rule.read_back.tool}"
    if rule.signed:
        yield "signed"
    if rule.cases:
        yield f"cases {len(rule.cases)}"
    blanked = redactions(rule)
    lists = {
        "tags": rule.tags,
        "rules on": rule.arguments,
        "redact": blanked.fields + blanked.patterns,
        "audit": rule.audit,
    }
    yield from (f"{label} {', '.join(names)}" for label, names in lists.items() if names)
