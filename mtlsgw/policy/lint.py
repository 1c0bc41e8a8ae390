"""Finds mistakes in rules, flows and token settings by reading the configuration alone.

Each finding is one line for the operator. Mistakes that show only once a backend has listed its
tools are found in `mtlsgw.catalog.lint`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema_rs import ValidationError

from mtlsgw.policy.access import consequence
from mtlsgw.policy.arguments import Condition, referenced
from mtlsgw.policy.formats.patterns import compile_pattern
from mtlsgw.policy.read_back import check_placeholders
from mtlsgw.policy.redact import Redactor, redactions
from mtlsgw.policy.schema import first_line
from mtlsgw.policy.tool import conflict_among, entries_for, entry_source
from mtlsgw.policy.values import copied, keys, quoted, strings
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.model import Settings
from mtlsgw.settings.rules import Case, ReadBack, Redact, ToolRule
from mtlsgw.settings.templates import CREDENTIALS, PLACEHOLDER


def check_rules(settings: Settings) -> list[str]:
    """The errors in entries and flows. The gateway does not load a configuration that has any."""
    errors = [e for name, each in settings.backends.items() for e in _check_backend(name, each)]
    return list(dict.fromkeys([*errors, *_check_flows(settings)]))


def check_token_rules(settings: Settings) -> Iterator[str]:
    """The errors in how backends use token claims, and in what `oauth.scopes` refers to."""
    oauth = settings.oauth
    # Tokens that agree in these claims share a child process. So a backend may not be started
    # with any other claim: one token's value would be used for another token's calls.
    identity_claims = ("sub", "iss", *oauth.claims) if oauth else ()
    for name, backend in settings.backends.items():
        for claim in backend.uses("token"):
            if claim not in identity_claims:
                remedy = f"add {claim} to oauth.claims" if oauth else "configure `oauth`"
                yield f"backends.{name} is started with {{{{token:{claim}}}}}; {remedy}"
    tags = settings.defined_tags()
    for name, scope in oauth.scopes.items() if oauth else ():
        for tag in scope.tags:
            if tag not in tags:
                yield f"oauth.scopes.{name}: no backend or tool has the tag {quoted(tag)}; tag one"
        named = [tool.partition("/")[0] for tool in scope.tools if "/" in tool]
        for wanted in (*named, *scope.resources, *scope.prompts):
            if "*" not in wanted and wanted not in settings.backends:
                yield f"oauth.scopes.{name}: there is no backend {quoted(wanted)}; correct the name"


def delegate_warnings(settings: Settings) -> Iterator[str]:
    """If there are delegates, warn of backends that tell callers apart only by `{{cert:name}}`.

    Everyone behind a delegate has the delegate's certificate, so that backend sees them as one.
    """
    if not (settings.oauth and settings.oauth.delegate_resource):
        return
    for name, backend in settings.backends.items():
        in_rules = {pair for rule in backend.tools.values() for pair in referenced(rule.arguments)}
        by_name = "name" in backend.uses("cert") or ("cert", "name") in in_rules
        if by_name and not backend.uses("token") and "token" not in dict(in_rules):
            yield (
                f"backend {name}: all people behind one delegate have the same {{{{cert:name}}}};"
                " grant delegates only a copy of this backend that uses {{token:sub}}"
            )


def _check_backend(backend: str, settings: Backend) -> Iterator[str]:
    for key, pattern, rule in settings.entries():
        yield from _check_entry(entry_source(backend, key), rule)
        # An entry that matches this pattern, read as a name, also matches every tool that the
        # pattern matches. So a conflict between them is certain.
        if conflict := conflict_among(entries_for(backend, settings, pattern)):
            yield f"{conflict}; keep one"


def _check_entry(source: str, rule: ToolRule) -> Iterator[str]:
    if rule.access == ():
        yield f"{source}.access is empty; name read, write, operate or destructive"
    for name, written in rule.arguments.items():
        yield from _check_condition(f"{source}.arguments.{name}", written, rule.relative_to)
    for index, case in enumerate(rule.cases):
        yield from _check_case(f"{source}.cases[{index}]", case, rule.relative_to)
        if _is_stricter_by_location(rule, index):
            yield (
                f"{source}.cases[{index}] is stricter than its entry, but under and hosts miss"
                " other spellings of the same place; make the entry strict, and let a case"
                " lower it for the places that are safe"
            )
    if rule.read_back:
        yield from _check_read_back(f"{source}.read_back", rule.read_back)
    try:
        _check_redactions(redactions(rule))
    except ValueError as error:
        yield f"{source}.redact: {error}"


def _check_read_back(source: str, rule: ReadBack) -> Iterator[str]:
    yield from (f"{source}: {error}" for error in check_placeholders(rule))
    try:
        _require_json(rule.arguments)
    except ValueError as error:
        yield f"{source}: {error}"


def _check_case(source: str, case: Case, base: Path) -> Iterator[str]:
    if not case.when:
        yield f"{source}.when is empty; name an argument, as in {{method: {{const: GET}}}}"
    if case.access == () or not (case.access or case.approval):
        yield f"{source} sets neither access nor approval; set one"
    for name, written in case.when.items():
        if "default" in written or "optional" in written:
            yield f"{source}.when.{name}: default and optional belong under arguments"
        yield from _check_condition(f"{source}.when.{name}", written, base)


def _is_stricter_by_location(rule: ToolRule, index: int) -> bool:
    """Whether a case uses `under` or `hosts`, and is stricter than its entry.

    A caller could avoid such a case. `/srv/../etc` does not match `under: /etc`, so the call would
    get the entry's milder terms.
    """
    case = rule.cases[index]
    if not any(written.keys() & {"under", "hosts"} for written in case.when.values()):
        return False
    usual, matched = (consequence([rule], (choice,), None) for choice in (None, index))
    highest = [max(each.value for each in side.needs) for side in (matched, usual)]
    return matched.hold > usual.hold or highest[0] > highest[1]


def _check_condition(source: str, written: Json, base: Path) -> Iterator[str]:
    try:
        _require_json(written)
        _require_placeholders(written)
        _require_no_backspace(written)
        if any("*" in root for root in strings(written.get("under"))):
            raise ValueError("under takes no wildcard; a folder covers all that lies below it")
        _require_fitting_default(_with_samples(written, base), written)
    except ValueError as error:
        steps = error.instance_path if isinstance(error, ValidationError) else []
        yield f"{'.'.join(map(str, [source, *steps]))}: {first_line(error)}"


def _require_json(written: Json) -> None:
    try:
        intact = copied(written) == written
    except TypeError:
        intact = False
    if not intact:
        raise ValueError("it holds a value that JSON lacks, such as a date; put that in quotes")


def _require_placeholders(written: Json) -> None:
    for source, name in referenced(written):
        if source not in CREDENTIALS or not name:
            usable = "{{cert:ATTRIBUTE}} and {{token:CLAIM}}"
            raise ValueError(f"rules cannot use {{{{{source}}}}}, only {usable}")
    for text in [*(PLACEHOLDER.sub("", text) for text in strings(written)), *keys(written)]:
        if "{{" in text:
            raise ValueError("placeholders are values of the form {{cert:ATTRIBUTE}}")


def _require_no_backspace(value: Any) -> None:
    if any("\b" in text for text in strings(value)):
        raise ValueError(r"in double quotes \b is a backspace; put the pattern in single quotes")


def _with_samples(written: Json, base: Path) -> Condition:
    """Compile a rule with a sample for each placeholder: a word, or a number if that is refused."""
    values = dict.fromkeys(referenced(written), "sample")
    for _ in range(len(values) + 1):
        try:
            return Condition("", written, values, base)
        except Refused as refusal:
            values |= {key: "1" for key in values if key[1] == refusal.data["attribute"]}
    raise ValueError("one attribute cannot be both a number and a host")


def _require_fitting_default(condition: Condition, written: Json) -> None:
    if "default" not in written or referenced(written):
        return
    default = written["default"]
    paths = condition.folders.to_resolve(default) if condition.folders else []
    if not condition.admits(default, {path: path for path in paths}):
        raise ValueError(f"the default {quoted(default)} breaks this very rule")


def _check_redactions(wanted: Redact) -> None:
    if "" in wanted.fields:
        raise ValueError("a field's name is empty")
    for field in wanted.fields:
        if re.search(r"[\\*^|\[{\x08]|\.\+", field):
            raise ValueError(
                f"{quoted(field)} is not a field's name; list each name in full, and write a"
                " pattern as in {patterns: ['\\d{16}']}"
            )
    _require_no_backspace(list(wanted.patterns))
    for pattern in wanted.patterns:
        if referenced(pattern):
            raise ValueError("patterns here take no placeholders")
        if compile_pattern(pattern).fullmatch(b""):
            raise ValueError(f"{quoted(pattern)} matches empty text; use + in place of *")
    Redactor([wanted])


def _check_flows(settings: Settings) -> Iterator[str]:
    tags = settings.defined_tags()
    for index, flow in enumerate(settings.flows):
        for tag in (flow.after, flow.then):
            if tag not in tags:
                yield f"flows[{index}]: no backend or tool has the tag {quoted(tag)}; tag one"
        if flow.within <= 0:
            yield f"flows[{index}].within is zero, so the flow would never apply"
