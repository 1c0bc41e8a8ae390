"""One tool with the rules that match it. What is costly is compiled on first use."""

import itertools
from collections.abc import Callable, Iterator, Set
from functools import cache, cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.access import Choice, Consequence, classes, consequence, hinted
from mtlsgw.policy.arguments import ArgumentRules, referenced
from mtlsgw.policy.redact import Redactor, redactions
from mtlsgw.policy.schema import Validator, declared_arguments, first_line, input_validator
from mtlsgw.policy.selectors import glob_matches
from mtlsgw.policy.values import quoted, same
from mtlsgw.protocol.client_side import Mirrors, mirrored_arguments
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.rules import Case, ToolRule
from mtlsgw.settings.templates import CREDENTIALS

# Compiling argument rules once for all the tools and callers that would get the same.

REMEMBERED_BINDINGS = 1024


def conditions_of(rule: ToolRule) -> Iterator[tuple[str, Json]]:
    yield from rule.arguments.items()
    for case in rule.cases:
        yield from case.when.items()


class Rulebook:
    def __init__(self, entries: dict[str, ToolRule]) -> None:
        self._entries = entries
        written = [each for rule in entries.values() for _, each in conditions_of(rule)]
        self._references = sorted(referenced(written))
        self._compiled = lru_cache(REMEMBERED_BINDINGS)(self._compile)

    def for_caller(self, caller: Caller) -> ArgumentRules:
        return self._compiled(*map(caller.values.get, self._references))

    def _compile(self, *values: Any) -> ArgumentRules:
        if None in values:
            source, name = self._references[values.index(None)]
            credential, part = CREDENTIALS[source]
            message = f"This tool's rules need the {part} {name}, which your {credential} lacks."
            detail = f"a rule names {{{{{source}:{name}}}}}"
            raise Refused(Reason.ARGUMENT_NOT_ALLOWED, message, detail=detail)
        try:
            return ArgumentRules(self._entries, dict(zip(self._references, values, strict=True)))
        except ValueError as error:
            message = "Your certificate's values do not fit this tool's rules; tell the operator."
            raise Refused(Reason.ATTRIBUTE_UNUSABLE, message, detail=first_line(error)) from None


# A rulebook keeps its entries alive, so their ids are not reused while it is here.
_rulebooks: WeakValueDictionary[tuple[tuple[str, int], ...], Rulebook] = WeakValueDictionary()


def rulebook(entries: dict[str, ToolRule]) -> Rulebook:
    key = tuple((source, id(rule)) for source, rule in entries.items())
    return _rulebooks.get(key) or _rulebooks.setdefault(key, Rulebook(entries))


# One tool with the rules that match it. What is costly is compiled on first use.

PER_ARGUMENT = {"properties", "$schema", "$id", "$defs", "definitions"}


class Tool:
    def __init__(
        self,
        backend: str,
        settings: Backend,
        definition: Json,
        *,
        name: str | None = None,
        contested: bool = False,
        flow_tags: Set[str] = frozenset(),
    ) -> None:
        self.backend, self.settings, self.definition = backend, settings, definition
        self.own_name: str = definition["name"]
        self.name = self.own_name if name is None else name
        self.contested = contested  # Another backend offers this name too.
        self.entries = entries_for(backend, settings, self.own_name)
        self.rules = tuple(self.entries.values())
        self.tags = frozenset(settings.tags).union(*(rule.tags for rule in self.rules))
        self.rates = tuple(dict.fromkeys(rule.rate for rule in self.rules if rule.rate))
        self.in_flow = bool(self.tags & flow_tags)
        self.dedupe = max((rule.dedupe or 0 for rule in self.rules), default=0)
        self.signed = any(rule.signed for rule in self.rules)
        self.stateful = bool(self.rates or self.in_flow or self.dedupe or self.signed)
        self.read_back = next((rule.read_back for rule in self.rules if rule.read_back), None)
        self.ceiling = None if settings.max_access is None else classes(settings.max_access)
        self.hint = hinted(definition.get("annotations")) if settings.trust_annotations else None
        self.has_cases = any(rule.cases for rule in self.rules)
        self.has_rules = self.has_cases or any(rule.arguments for rule in self.rules)
        self.has_paths = any(
            "under" in written for rule in self.rules for _, written in conditions_of(rule)
        )
        self._audited = [name for rule in self.rules for name in rule.audit]

    @cached_property
    def validator(self) -> Validator:
        return input_validator(self.definition.get("inputSchema"))[0]

    @cached_property
    def mirrors(self) -> Mirrors:
        """The arguments that a modern request must repeat in headers."""
        return mirrored_arguments(self.definition.get("inputSchema"))

    @cached_property
    def declared(self) -> frozenset[str]:
        return declared_arguments(self.definition.get("inputSchema"))

    def takes(self, name: str, value: Any) -> bool:
        """Whether the tool's own schema lets an argument have this value."""
        return self._by_argument.is_valid({name: value})

    @cached_property
    def _by_argument(self) -> Validator:
        schema = self.definition.get("inputSchema")
        parts = schema.items() if isinstance(schema, dict) else ()
        return input_validator({word: part for word, part in parts if word in PER_ARGUMENT})[0]

    @cached_property
    def fault(self) -> str | None:
        """Why nobody may call the tool: its rules cannot all be kept."""
        for source, rule in self.entries.items():
            for name in _needed_arguments(rule, among_others="*" in source):
                if name not in self.declared:
                    return f"{source} needs the argument {quoted(name)}, which it does not declare"
        return conflict_among(self.entries)

    @cached_property
    def usual(self) -> Consequence:
        """What a call counts as when it meets no case."""
        return consequence(self.rules, (None,) * len(self.rules), self.hint)

    @cached_property
    def consequence(self) -> Callable[[Choice], Consequence]:
        rules, hint = self.rules, self.hint
        return cache(lambda choice: consequence(rules, choice, hint))

    @property
    def may_hold(self) -> bool:
        choices = itertools.product(*([None, *range(len(rule.cases))] for rule in self.rules))
        return any(self.consequence(choice).hold for choice in choices)

    def warning(self, choice: Choice) -> tuple[str | None, bool | None]:
        """A call's `consequence`, and whether it is `reversible`: not if any entry says not."""
        texts, verdicts = [], set()
        for rule, index in itertools.zip_longest(self.rules, choice):
            case = Case(when={}) if index is None else rule.cases[index]
            texts.append(case.consequence or rule.consequence)
            verdicts.add(rule.reversible if case.reversible is None else case.reversible)
        reversible = False if False in verdicts else (True in verdicts) or None
        return " ".join(dict.fromkeys(filter(None, texts))) or None, reversible

    @cached_property
    def rules_for(self) -> Callable[[Caller], ArgumentRules]:
        return rulebook(self.entries).for_caller

    def paths(self, caller: Caller, arguments: Json) -> list[str]:
        """The paths whose links must be resolved before the call can be decided."""
        return self.rules_for(caller).paths(arguments) if self.has_paths else []

    @cached_property
    def redact(self) -> Redactor | None:
        wanted = [each for each in map(redactions, self.rules) if each.fields or each.patterns]
        return Redactor(wanted) if wanted else None

    def audited(self, arguments: Json) -> Json | None:
        """The values that the audit log may show."""
        if not self._audited:
            return None
        chosen = {name: arguments[name] for name in self._audited if name in arguments}
        return self.redact.audited(chosen) if self.redact else chosen


def _needed_arguments(rule: ToolRule, among_others: bool) -> list[str]:
    """An entry for many tools may name an argument that only some of them have."""
    if among_others:
        return [n for n, w in rule.arguments.items() if "default" in w or not w.get("optional")]
    return [name for name, _ in conditions_of(rule)]


def entry_source(backend: str, key: str) -> str:
    return f"backends.{backend}.{key}"


def entries_for(backend: str, settings: Backend, own_name: str) -> dict[str, ToolRule]:
    """The entries that match a tool, by their place in the configuration."""
    return {
        entry_source(backend, key): rule
        for key, pattern, rule in settings.entries()
        if glob_matches(pattern, own_name)
    }


def conflict_among(entries: dict[str, ToolRule]) -> str | None:
    reading = [(source, rule.read_back) for source, rule in entries.items() if rule.read_back]
    for (first, one), (second, other) in itertools.pairwise(reading):
        if one != other:
            return f"{first} and {second} read back in different ways"
    return _conflicting_defaults(entries)


def _conflicting_defaults(entries: dict[str, ToolRule]) -> str | None:
    seen: dict[str, tuple[str, Any]] = {}
    for source, rule in entries.items():
        for name, written in rule.arguments.items():
            if "default" in written:
                first, default = seen.setdefault(name, (source, written["default"]))
                if not same(default, written["default"]):
                    return f"{first} and {source} give {quoted(name)} different defaults"
    return None
