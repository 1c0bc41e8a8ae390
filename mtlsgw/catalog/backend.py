"""One backend's catalog: the lists that it advertises, checked against its rules and its lock."""

import hashlib
from collections.abc import Mapping
from functools import cached_property

import msgspec

from mtlsgw.catalog.definitions import is_too_deep
from mtlsgw.policy.redact import Redactor
from mtlsgw.policy.selectors import glob_matches
from mtlsgw.policy.tool import entry_source, redactor_for
from mtlsgw.policy.values import same
from mtlsgw.protocol.messages import Json, encode
from mtlsgw.settings.backend import Backend

SHORTEST_COMPARED, LONGEST_COMPARED = 5, 128  # Characters of a name.
PROMPT = "prompt:"  # Before a prompt's name, where it stands among tools that are new or accepted.


class AdvertisedLists(msgspec.Struct, frozen=True):
    """What a backend says that it has, as its own JSON.

    Each entry has a string `name` (or `uriTemplate`, `uri`). All else in it is unchecked.
    """

    capabilities: Json = {}
    instructions: str | None = None
    tools: list[Json] = []
    prompts: list[Json] = []
    templates: list[Json] = []
    resources: list[Json] = []


def by_name(entries: list[Json]) -> dict[str, Json]:
    """The entries by name. Where a backend repeats a name, its first entry counts."""
    named: dict[str, Json] = {}
    for entry in entries:
        named.setdefault(entry["name"], entry)
    return named


class UriMatcher:
    """Scores how likely a URI is to be one backend's. A URI itself names no backend."""

    def __init__(self, advertised: AdvertisedLists) -> None:
        templates = {template["uriTemplate"] for template in advertised.templates}
        self._listed = templates | {resource["uri"] for resource in advertised.resources}
        self._starts = {template.partition("{")[0] for template in templates}
        self._lengths = sorted(set(map(len, self._starts)), reverse=True)
        self.schemes = {uri.partition(":")[0] for uri in self._listed if ":" in uri}

    def score(self, uri: str) -> float:
        """A listed URI beats the longest start of a template, which beats a shared scheme."""
        if uri in self._listed:
            return float("inf")
        for length in self._lengths:
            if (start := uri[:length]) in self._starts:
                return 1 + len(start)
        if not self._listed:  # Its tools may link to anything.
            return 0.25
        return 0.5 if uri.partition(":")[0] in self.schemes else 0


class BackendCatalog:
    """A backend's advertised lists, with its settings and its locked definitions. Immutable.

    It says which tools are withheld from everyone: those that differ from the lock, and those
    whose rule seems to be misspelt and so would not apply.
    """

    def __init__(
        self,
        backend: str,
        settings: Backend,
        advertised: AdvertisedLists,
        locked: Mapping[str, Json] | None = None,
    ) -> None:
        self.backend, self.settings, self.locked = backend, settings, locked
        self.advertised = advertised
        self.definitions = by_name(advertised.tools)
        self.prompts = by_name(advertised.prompts)

    @cached_property
    def acceptable(self) -> dict[str, Json]:
        """What can be new: its tools, and the prompts that have no tool's rules to take."""
        lone = {PROMPT + n: each for n, each in self.prompts.items() if not self.has_namesake(n)}
        return lone | self.definitions

    def has_namesake(self, prompt: str) -> bool:
        """An entry with the prompt's name counts even once the tool is gone, so no rule lapses."""
        return prompt in self.definitions or prompt in self.named

    @cached_property
    def uris(self) -> UriMatcher:
        return UriMatcher(self.advertised)

    @cached_property
    def redact(self) -> Redactor | None:
        """For its resources and prompts, which may hold any tool's data: every entry's `redact`."""
        return redactor_for(rule for _, _, rule in self.settings.entries())

    def reviewed(self, own_name: str) -> bool:
        """Whether an entry has a tool's exact name."""
        return own_name in self.named

    def disabled(self, own_name: str) -> str | None:
        """The entry that switches a tool off, if one does."""
        found = (key for key, pattern in self._disabling if glob_matches(pattern, own_name))
        return next((entry_source(self.backend, key) for key in found), None)

    @cached_property
    def _disabling(self) -> list[tuple[str, str]]:
        return [(key, pattern) for key, pattern, rule in self.settings.entries() if rule.disabled]

    @property
    def claimed_names(self) -> list[str]:
        """The tool names that this backend takes in the merged catalog.

        With a lock they are the locked names, so that an upgrade of this backend cannot rename
        another backend's tool.
        """
        if self.locked is None:
            return list(self.definitions)
        offered = [name for name in self.definitions if name in self.locked]
        return list(dict.fromkeys([*offered, *self.locked]))

    def withheld(self, own_name: str) -> str | None:
        """Why a tool is not served, if it is not."""
        if own_name not in self.definitions:
            return "its backend no longer offers it"
        if is_too_deep(self.definitions[own_name]):
            return "its definition nests too deeply for clients to read"
        if key := self._misaddressed(own_name):
            source = entry_source(self.backend, key)
            return f"{source} seems meant for it, but entries go by the backend's own names"
        if key := self._misspelt(own_name):
            source = entry_source(self.backend, key)
            return f"{source} names no tool, and seems meant for it; correct or remove that entry"
        if self.locked is None or same(self.locked.get(own_name), self.definitions[own_name]):
            return None
        change = "has changed" if own_name in self.locked else "is new"
        return f"it {change} since the last `mtlsgw lock`"

    def _misaddressed(self, own_name: str) -> str | None:
        """The key of an entry that names the tool as clients or grants do, not by its own name."""
        names = self.settings.prefix + own_name, f"{self.backend}/{own_name}"
        unmatched = self._unmatched_entries.items()
        return next((key for key, p in unmatched if any(glob_matches(p, n) for n in names)), None)

    @cached_property
    def _unmatched_entries(self) -> dict[str, str]:
        """The entries that look like a prefixed or qualified name, and match no tool."""
        starts = tuple(filter(None, (self.settings.prefix, f"{self.backend}/")))
        return {
            key: pattern
            for key, pattern, _ in self.settings.entries()
            if pattern.startswith(starts)
            and not any(glob_matches(pattern, name) for name in self.definitions)
        }

    def _misspelt(self, own_name: str) -> str | None:
        """The key of an entry that misses the tool by a typo, if the tool has no entry itself."""
        if not self._stray_spellings or own_name in self.named:
            return None
        return min(filter(None, map(self._stray_spellings.get, _spellings(own_name))), default=None)

    @cached_property
    def named(self) -> dict[str, str]:
        """The key of each entry that has an exact name, by that name."""
        return {name: key for key, name, _ in self.settings.entries() if "*" not in name}

    @cached_property
    def _stray_spellings(self) -> dict[str, str]:
        strays = ((name, key) for name, key in self.named.items() if name not in self.definitions)
        return {spelling: key for name, key in strays for spelling in _spellings(name)}


def _spellings(name: str) -> set[str]:
    """Variants of a name. Names that differ only in case, separators and one letter share one.

    The first letter and digits count, since `get` and `set`, or `v1` and `v2`, are not typos.
    """
    word = "".join(filter(str.isalnum, name[:LONGEST_COMPARED].casefold()))
    places = range(1, len(word)) if len(word) >= SHORTEST_COMPARED else ()
    return {word, *(word[:at] + word[at + 1 :] for at in places if word[at].isalpha())}


def program_digest(settings: Backend) -> str:
    """Stands for the program behind a backend's name. Saved lists and approvals are tied to it."""
    program = [settings.command, settings.env, settings.cwd, settings.shared]
    return hashlib.sha256(encode(program)).hexdigest()
