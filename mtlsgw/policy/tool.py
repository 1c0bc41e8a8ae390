"""A tool together with the configuration entries that match it.

A `Tool` is the same for every caller. Its schemas and rules are compiled on first use, because a
gateway may list many tools that are never called.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Set
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.access import Choice, Consequence, classes, consequence, hinted
from mtlsgw.policy.arguments import ArgumentRules, referenced
from mtlsgw.policy.cost import CheckCost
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

MAX_BINDINGS = 1024  # How many sets of callers' values one Rulebook keeps compiled.
# The keywords of an input schema that are needed to validate one argument without the others.
PER_ARGUMENT = {"properties", "$schema", "$id", "$defs", "definitions"}


class Aliases(NamedTuple):
    """A backend's earlier names and prefixes. A deny matches by them; an allow does not."""

    backends: tuple[str, ...] = ()
    prefixes: frozenset[str] = frozenset()


NO_ALIASES = Aliases()


class Tool:
    """A backend's tool, with the combined settings of all entries that match it.

    `name` is what clients see, and `own_name` is what the backend calls it. `flow_tags` are the
    tags that any flow names.
    """

    def __init__(
        self,
        backend: str,
        settings: Backend,
        definition: Json,
        *,
        name: str | None = None,
        contested: bool = False,
        flow_tags: Set[str] = frozenset(),
        aliases: Aliases = NO_ALIASES,
    ) -> None:
        self.backend, self.settings, self.definition = backend, settings, definition
        self.own_name: str = definition["name"]
        self.name = self.own_name if name is None else name
        self.contested = contested  # Another backend offers this name too.
        self.aliases = aliases
        self.entries = entries_for(backend, settings, self.own_name)
        self.rules = tuple(self.entries.values())
        self.tags = frozenset(settings.tags).union(*(rule.tags for rule in self.rules))
        self.rates = tuple(dict.fromkeys(rule.rate for rule in self.rules if rule.rate))
        self.in_flow = bool(self.tags & flow_tags)
        self.dedupe = max((rule.dedupe or 0 for rule in self.rules), default=0)
        self.signed = any(rule.signed for rule in self.rules)
        # Whether every call needs the store, even one that needs no approval.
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

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets what it needs to check a call, and compiles that itself."""
        return partial(Tool, name=self.name), (self.backend, self.settings, self.definition)

    @cached_property
    def cost(self) -> CheckCost:
        """How long checking a call can take."""
        written = (each for rule in self.rules for each in conditions_of(rule))
        return CheckCost(self.definition.get("inputSchema"), written)

    @cached_property
    def validator(self) -> Validator:
        """The tool's own input schema, compiled."""
        return input_validator(self.definition.get("inputSchema"))[0]

    @cached_property
    def mirrors(self) -> Mirrors:
        """The arguments that a modern request must repeat in headers."""
        return mirrored_arguments(self.definition.get("inputSchema"))

    @cached_property
    def declared(self) -> frozenset[str]:
        """The names of the arguments that the tool's own schema declares."""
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
    def config_error(self) -> str | None:
        """Why the tool must be withheld from everyone, or None.

        Either its entries conflict, or a rule names an argument that the tool does not declare.
        That name may be misspelt, which would leave the real argument unchecked.
        """
        for source, rule in self.entries.items():
            for name in _needed_arguments(rule, has_wildcard="*" in source):
                if name not in self.declared:
                    return f"{source} needs the argument {quoted(name)}, which it does not declare"
        return conflict_among(self.entries)

    @cached_property
    def usual(self) -> Consequence:
        """The classification of a call that matches no case."""
        return consequence(self.rules, (None,) * len(self.rules), self.hint)

    @cached_property
    def consequence(self) -> Callable[[Choice], Consequence]:
        """A cached function that classifies a call by the cases that it matched."""
        rules, hint = self.rules, self.hint
        return cache(lambda choice: consequence(rules, choice, hint))

    @property
    def may_hold(self) -> bool:
        """Whether the entries hold some or all calls for approval. Flows are not considered."""
        choices = itertools.product(*([None, *range(len(rule.cases))] for rule in self.rules))
        return any(self.consequence(choice).hold for choice in choices)

    def approval_notice(self, choice: Choice) -> tuple[str | None, bool | None]:
        """What an approver is told about a call: its `consequence` text, and `reversible`.

        Each is None if no entry states it. One entry that says "not reversible" overrides the rest.
        """
        texts, verdicts = [], set()
        for rule, index in itertools.zip_longest(self.rules, choice):
            case = Case(when={}) if index is None else rule.cases[index]
            texts.append(case.consequence or rule.consequence)
            verdicts.add(rule.reversible if case.reversible is None else case.reversible)
        reversible = False if False in verdicts else (True in verdicts) or None
        return " ".join(dict.fromkeys(filter(None, texts))) or None, reversible

    @cached_property
    def rules_for(self) -> Callable[[Caller], ArgumentRules]:
        """`Rulebook.for_caller` for this tool's entries."""
        return rulebook(self.entries).for_caller

    def paths(self, caller: Caller, arguments: Json) -> list[str]:
        """The paths whose symbolic links must be resolved before `check_call`."""
        return self.rules_for(caller).paths(arguments) if self.has_paths else []

    @cached_property
    def redact(self) -> Redactor | None:
        """The redactor for this tool's output, or None if nothing is redacted."""
        return redactor_for(self.rules)

    def audited(self, arguments: Json) -> Json | None:
        """The argument values that `audit` names, redacted. None if it names none."""
        if not self._audited:
            return None
        chosen = {name: arguments[name] for name in self._audited if name in arguments}
        return self.redact.audited(chosen) if self.redact else chosen


class Rulebook:
    """Compiles the argument rules of some entries, once for all callers with the same values."""

    def __init__(self, entries: dict[str, ToolRule]) -> None:
        self._entries = entries
        written = [each for rule in entries.values() for _, each in conditions_of(rule)]
        self._references = sorted(referenced(written))
        self._compiled = lru_cache(MAX_BINDINGS)(self._compile)

    def for_caller(self, caller: Caller) -> ArgumentRules:
        """The rules with the caller's values filled in.

        Raises Refused if the caller lacks a value that they need, or has one that does not fit.
        """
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


# Keyed by the entries' ids. A rulebook keeps its entries alive, so no id in a key is reused.
_rulebooks: WeakValueDictionary[tuple[tuple[str, int], ...], Rulebook] = WeakValueDictionary()


def rulebook(entries: dict[str, ToolRule]) -> Rulebook:
    """The one Rulebook that all tools with exactly these entries share."""
    key = tuple((source, id(rule)) for source, rule in entries.items())
    return _rulebooks.get(key) or _rulebooks.setdefault(key, Rulebook(entries))


def redactor_for(rules: Iterable[ToolRule]) -> Redactor | None:
    """One redactor for all of these entries, or None if they redact nothing."""
    wanted = [each for each in map(redactions, rules) if each.fields or each.patterns]
    return Redactor(wanted) if wanted else None


def conditions_of(rule: ToolRule) -> Iterator[tuple[str, Json]]:
    """Every argument rule of an entry as written, those in cases too, with the argument's name."""
    yield from rule.arguments.items()
    for case in rule.cases:
        yield from case.when.items()


def entry_source(backend: str, key: str) -> str:
    """Where an entry stands in the configuration, for messages."""
    return f"backends.{backend}.{key}"


def entries_for(backend: str, settings: Backend, own_name: str) -> dict[str, ToolRule]:
    """The entries that match a tool, each under its `entry_source`."""
    return {
        entry_source(backend, key): rule
        for key, pattern, rule in settings.entries()
        if glob_matches(pattern, own_name)
    }


def conflict_among(entries: dict[str, ToolRule]) -> str | None:
    """A message if two entries give different read-backs or defaults. Otherwise None."""
    reading = [(source, rule.read_back) for source, rule in entries.items() if rule.read_back]
    for (first, one), (second, other) in itertools.pairwise(reading):
        if one != other:
            return f"{first} and {second} read back in different ways"
    return _conflicting_defaults(entries)


def _needed_arguments(rule: ToolRule, has_wildcard: bool) -> list[str]:
    """The arguments that a tool must declare for this entry to apply to it.

    An entry with a wildcard may have cases and optional rules for arguments that only some of its
    tools have.
    """
    if has_wildcard:
        return [n for n, w in rule.arguments.items() if "default" in w or not w.get("optional")]
    return [name for name, _ in conditions_of(rule)]


def _conflicting_defaults(entries: dict[str, ToolRule]) -> str | None:
    seen: dict[str, tuple[str, Any]] = {}
    for source, rule in entries.items():
        for name, written in rule.arguments.items():
            if "default" in written:
                first, default = seen.setdefault(name, (source, written["default"]))
                if not same(default, written["default"]):
                    return f"{first} and {source} give {quoted(name)} different defaults"
    return None
