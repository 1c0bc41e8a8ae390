"""Findings for `check` and `status` that need the backends' catalogs. They decide no call."""

import re
from collections.abc import Iterator
from typing import Any

from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.catalog.definitions import well_formed
from mtlsgw.catalog.history import History, why_new
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.names import Names
from mtlsgw.policy.arguments import referenced
from mtlsgw.policy.grants import deniable_names
from mtlsgw.policy.schema import IMPLIED, input_validator
from mtlsgw.policy.selectors import glob_matches
from mtlsgw.policy.tool import Tool, conditions_of, entry_source
from mtlsgw.policy.values import as_list, quoted
from mtlsgw.protocol.messages import Json
from mtlsgw.settings.rules import ToolRule
from pki.grant import Kind, Selector

# Clients cap a name at about 64 characters, of which their own prefix takes up to 18.
LONGEST_SAFE_NAME = 46
NO_MATCH = "matches no tool; entries go by the backend's own names, without the prefix"


def problems(merged: MergedCatalog) -> list[str]:
    """Each backend's own problems, then those of names and read-backs across backends."""
    catalogs, history = merged.backends.values(), merged.history
    own = (text for catalog in catalogs for text in _backend_problems(catalog, history))
    return [
        *dict.fromkeys(own),
        *errors(merged),
        *kept_names(merged),
        *_collisions(merged.tool_names, "tool"),
        *_collisions(merged.prompt_names, "prompt"),
        *_unsafe_names(merged.tool_names),
        *_unusable_read_backs(merged),
    ]


def errors(merged: MergedCatalog) -> list[str]:
    """Those of `problems` that fail `check`: entries with an exact name that match no tool."""
    found = []
    for backend, settings in merged.settings.backends.items():
        catalog, record = merged.backends.get(backend), merged.history.of(backend)
        offered = record.personal.union(catalog.definitions if catalog else record.common)
        is_known = offered or (catalog and not settings.is_personal)
        for key, name, _ in settings.entries() if is_known else ():
            if "*" not in name and name not in offered:
                found.append(f"{entry_source(backend, key)} {NO_MATCH}")
    return found


def kept_names(merged: MergedCatalog) -> Iterator[str]:
    """Names that a backend wants, and that another still owns without offering them."""
    for names, noun in ((merged.tool_names, "tool"), (merged.prompt_names, "prompt")):
        kept: dict[tuple[str, str], list[tuple[str, str]]] = {}
        for wanted, shown in names.renamed:
            owner = names.owners.get(wanted, "")
            is_away = owner in merged.settings.backends and owner not in merged.backends
            if wanted not in names.origins and not is_away:
                kept.setdefault((owner, names.origins[shown].backend), []).append((wanted, shown))
        for (owner, backend), ((wanted, shown), *rest) in kept.items():
            more = f" (and so for {len(rest)} more)" if rest else ""
            yield (
                f"{backend}'s {noun} {quoted(wanted)} is shown as {quoted(shown)}{more}, since"
                f" {owner} had that name; to hand it over, run `mtlsgw release {owner}`"
            )


def deny_problem(merged: MergedCatalog, deny: Selector) -> str | None:
    """What is wrong with a deny that matches nothing, or only by a backend's earlier name."""
    if deny.kind is Kind.TAG:
        return None if deny.value in merged.tags else "names no tag, so its holder is refused"
    matched = {
        name: backend
        for backend in merged.settings.backends
        for name in (*merged.aliases[backend].backends, backend)
        if _matches_under(merged, deny, backend, name)
    }
    if not matched:
        return "matches nothing; issue a certificate with the right name"
    if matched.keys().isdisjoint(matched.values()):
        heirs = ", ".join(sorted(set(matched.values())))
        return f"names a backend that is gone, and now applies to {heirs}; issue it again"
    return None


def _matches_under(merged: MergedCatalog, deny: Selector, backend: str, name: str) -> bool:
    """Whether a deny matches anything of a backend, if that had this name."""
    pattern, slash, tool = deny.value.partition("/")
    if deny.kind is not Kind.TOOL:
        return glob_matches(pattern, name)
    offered, prefix = merged.history.of(backend).offered, merged.settings.backends[backend].prefix
    if slash:
        unknown = not offered and backend not in merged.backends
        matches = unknown or any(glob_matches(tool, own_name) for own_name in offered)
        return matches and glob_matches(pattern, name)
    aliases = merged.aliases[backend]
    return any(deny.value in deniable_names(name, prefix, aliases, each) for each in offered)


def _backend_problems(catalog: BackendCatalog, history: History) -> Iterator[str]:
    backend = catalog.backend
    tools = [Tool(backend, catalog.settings, each) for each in catalog.definitions.values()]
    for tool in (tool for tool in tools if not catalog.disabled(tool.own_name)):
        about = f"{backend}: the tool {quoted(tool.own_name)}"
        if why := catalog.withheld(tool.own_name) or tool.config_error:
            yield f"{about} is withheld: {why}"
        elif history.is_withheld(catalog, tool.own_name):
            yield f"{about} is withheld: {why_new(backend, tool.own_name)}"
        elif faults := input_validator(tool.definition.get("inputSchema"))[1]:
            yield f"{about} has a faulty inputSchema: {'; '.join(faults)}"
    for name in sorted(catalog.acceptable.keys() - catalog.definitions.keys()):
        if history.is_withheld(catalog, name):
            yield f"{backend}: {quoted(name)} is withheld: {why_new(backend, name)}"
    if len(tools) < len(catalog.advertised.tools):
        yield f"{backend} offers several tools of one name; the first one counts"
    for key, pattern, rule in catalog.settings.entries():
        matched = [tool for tool in tools if glob_matches(pattern, tool.own_name)]
        if matched:
            yield from (f"{entry_source(backend, key)} {t}" for t in _unused_parts(rule, matched))
        elif "*" in pattern:
            yield f"{entry_source(backend, key)} {NO_MATCH}"


def _collisions(names: Names, noun: str) -> Iterator[str]:
    for wanted, shown in (pair for pair in names.renamed if pair[0] in names.origins):
        first, second = names.origins[wanted].backend, names.origins[shown].backend
        grants = ", and a bare grant of that name matches neither" if noun == "tool" else ""
        yield (
            f"{first} and {second} both offer the {noun} {quoted(wanted)}: {second}'s is"
            f" shown as {quoted(shown)}{grants}; give {second} a prefix"
        )


def _unsafe_names(names: Names) -> Iterator[str]:
    for name, origin in names.origins.items():
        warning = f"{origin.backend}: some clients will drop the tool {quoted(name)}"
        if len(name) > LONGEST_SAFE_NAME:
            yield f"{warning}, whose name has {len(name)} characters; {LONGEST_SAFE_NAME} fit"
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            yield f"{warning}, since they take only letters, digits, _ and - in a name"


def _unusable_read_backs(merged: MergedCatalog) -> Iterator[str]:
    for tool in merged.served():
        if tool.read_back:
            name = merged.name_of(tool.backend, tool.read_back.tool)
            if isinstance(reader := merged.find(name), str):
                yield f"{tool.name} cannot be read back with {quoted(name)}: {reader}"
            elif reader.signed or (reader.usual.hold and not reader.has_cases):
                why = "the gateway can neither sign nor wait for approval"
                yield f"{tool.name} cannot be read back with {quoted(name)}: {why}"


def _unused_parts(rule: ToolRule, matched: list[Tool]) -> Iterator[str]:
    """The parts of an entry that can never match the tools that the entry is for."""
    named = {*rule.audit, *(name for name, _ in conditions_of(rule))}
    for name in sorted(named.difference(*(tool.declared for tool in matched))):
        yield f"names the argument {quoted(name)}, which none of its tools declares"
    for name, written in conditions_of(rule):
        if tools := [tool for tool in matched if name in tool.declared]:
            yield from _misfits(name, written, tools)


def _misfits(name: str, written: Json, tools: list[Tool]) -> Iterator[str]:
    for word in sorted(written.keys() & IMPLIED.keys()):
        if not any(_may_be(IMPLIED[word], tool, name) for tool in tools):
            yield f"has {word} for {quoted(name)}, which is no {IMPLIED[word]} in the tool's schema"
    for value in _named_values(written):
        if referenced(value):
            is_text = isinstance(value, str) and "type" not in written
            if is_text and not any(_may_be("string", tool, name) for tool in tools):
                yield f"gives {quoted(name)} text, which it is not; for a number add type: integer"
        elif not any(tool.takes(name, value) for tool in tools):
            yield (
                f"names {quoted(value)} for {quoted(name)}, which the tool's own schema"
                " refuses; check its spelling, and whether it needs quotes"
            )


def _named_values(written: Any) -> list[Any]:
    if not isinstance(written, dict):
        return []
    single = [written[word] for word in ("const", "default") if word in written]
    return [*single, *written.get("enum", []), *_named_values(written.get("not"))]


def _may_be(kind: str, tool: Tool, name: str) -> bool:
    own = well_formed(tool.definition)["inputSchema"].get("properties", {}).get(name, {})
    stated = as_list(own.get("type", kind))
    return kind in stated or (kind == "number" and "integer" in stated)
