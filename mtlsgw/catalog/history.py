"""What the gateway remembers of each backend, so that a change to one lifts no restriction.

- A name that clients see belongs to the first backend that got it, until that is released.
- The tools of a backend's first list are accepted. Any later one is *new* until the operator
  accepts it, or names it in an entry. Locking does not accept it, since `lock` takes every tool.
  The same holds for a prompt with no namesake tool, which is recorded as `prompt:NAME`.
- A backend that appears in place of a removed one, and resembles it, takes over its denies and its
  accepted tools. If it is the very same program, it also takes over its names.

Everything here is a pure function of the records. `mtlsgw.recorder` keeps them in the store.
"""

import hashlib
import shlex
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Literal

import msgspec
from msgspec.structs import replace

from mtlsgw.catalog.backend import PROMPT, AdvertisedLists, BackendCatalog, program_digest
from mtlsgw.catalog.lock import Locked
from mtlsgw.catalog.names import Names
from mtlsgw.policy.tool import Aliases
from mtlsgw.protocol.messages import Json, encode
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.model import Settings

FORMAT = 1
# A record stops growing at these bounds. A tool that is left out of it counts as new.
MAX_NAMES, LONGEST_NAME, MAX_NEW, MAX_SCHEMES = 100_000, 1024, 1000, 64
LONGEST_DESCRIPTION, MAX_PROGRAMS = 500, 8

NameKind = Literal["tool_names", "prompt_names"]


class NewTool(msgspec.Struct, frozen=True):
    """A tool that appeared after its backend's first list, and that nobody has accepted."""

    description: str = ""
    identity: str | None = None  # Whose child listed it. None: it is in the common list.
    before_rules: bool = False  # Its backend had no rules then, so any later ones knew of it.


class BackendRecord(msgspec.Struct, frozen=True):
    """The stored history of one backend. It outlasts the backend's removal."""

    lineage: str  # Its first name. Backends that differ only by a rename have the same.
    format: int = FORMAT
    programs: tuple[str, ...] = ()  # Its latest values of `program_digest`.
    command: str = ""  # A digest of the latest command alone.
    predecessors: frozenset[str] = frozenset()  # The backends whose place it took.
    prefixes: frozenset[str] = frozenset()  # All that it, or they, ever had.
    # The names that it owns, as clients see them.
    tool_names: frozenset[str] = frozenset()
    prompt_names: frozenset[str] = frozenset()
    # By its own names: the common list, and what only identities' own children have listed.
    common: frozenset[str] = frozenset()
    personal: frozenset[str] = frozenset()
    removed: frozenset[str] = frozenset()  # From the common list. An old child may still list them.
    prompts: frozenset[str] = frozenset()
    schemes: frozenset[str] = frozenset()  # Of its resources.
    awaits_caller: bool = False  # It lists no tools without a caller's values, and had none yet.
    awaits_prompts: bool = False  # No child has given it a first list yet.
    accepted: frozenset[str] = frozenset()
    new: dict[str, NewTool] = {}

    @property
    def offered(self) -> frozenset[str]:
        return self.common | self.personal

    def covers(self, catalog: BackendCatalog) -> bool:
        """Whether an identity's list would change nothing here, as is usual."""
        known = self.common.issuperset(catalog.definitions) and not self.new
        return (
            known
            and not self.awaits_prompts
            and self.prompts >= catalog.prompts.keys()
            and self.schemes >= catalog.uris.schemes
        )


NO_RECORD = BackendRecord("")


class History:
    """Every backend's record, under one configuration. Immutable: a change returns another."""

    def __init__(
        self,
        settings: Settings,
        records: Mapping[str, BackendRecord] | None = None,
        locked: Locked | None = None,
    ) -> None:
        self.settings, self.records, self.locked = settings, records or {}, locked or {}

    def of(self, backend: str) -> BackendRecord:
        return self.records.get(backend, NO_RECORD)

    def owners(self, kind: NameKind) -> dict[str, str]:
        """The backend that owns each name. It may be one that is no longer configured."""
        configured = [name for name in self.settings.backends if name in self.records]
        heirs = {self.records[name].lineage: name for name in reversed(configured)}
        owners: dict[str, str] = {}
        for name in [*sorted(self.records.keys() - configured), *reversed(configured)]:
            record = self.records[name]
            owner = name if name in configured else heirs.get(record.lineage, name)
            owners |= dict.fromkeys(getattr(record, kind), owner)
        return owners

    def aliases(self, backend: str) -> Aliases:
        """The earlier names and prefixes by which a deny still matches this backend."""
        record = self.of(backend)
        kin = {name for name, other in self.records.items() if other.lineage == record.lineage}
        prefixes = record.prefixes.union(*(self.records[name].prefixes for name in kin))
        return Aliases(tuple(sorted((record.predecessors | kin) - {backend})), prefixes)

    def is_new(self, catalog: BackendCatalog, own_name: str) -> bool:
        """Whether a tool came later and is unreviewed, so that a deny may miss it."""
        record = self.records.get(catalog.backend)
        return bool(record and own_name not in record.accepted and not catalog.reviewed(own_name))

    def is_withheld(self, catalog: BackendCatalog, own_name: str) -> bool:
        """Whether a tool is new to its backend's rules, and so is withheld from everyone."""
        new = self.of(catalog.backend).new.get(own_name, NewTool())
        ruled = bool(catalog.settings.tools) and not new.before_rules
        return ruled and self.is_new(catalog, own_name)

    def relisted_since(self, old: "History") -> Collection[str]:
        """The backends whose lists differ for clients, because of an acceptance or a release."""
        pairs = {name: (before, self.of(name)) for name, before in old.records.items()}
        if any(
            a.tool_names - b.tool_names or a.prompt_names - b.prompt_names
            for a, b in pairs.values()
        ):
            return self.settings.backends
        return [
            name for name, (before, now) in pairs.items() if now.accepted.intersection(before.new)
        ]

    # Changes

    def with_record(self, backend: str, record: BackendRecord) -> "History":
        if self.records.get(backend) == record:
            return self
        return History(self.settings, {**self.records, backend: record}, self.locked)

    def listed(
        self,
        catalog: BackendCatalog,
        identity: str | None = None,
        *,
        first: bool = False,
        first_child: bool = False,
    ) -> "History":
        """After a backend has listed. With `first`, this still counts as its first list.

        With `first_child`, it is from the child that gave the first. Its prompts may come late.
        """
        backend, tools = catalog.backend, _grown(frozenset(), catalog.definitions)
        record = self.records.get(backend) or self._first_record(catalog)
        if record.awaits_caller or (first and not record.predecessors):
            accepted = _grown(record.accepted, tools)
            awaits = record.awaits_caller and not tools
            record = replace(record, accepted=accepted, awaits_caller=awaits)
        is_late = first_child and not (record.prompts or record.predecessors)
        if record.awaits_prompts or is_late or (first and not record.predecessors):
            accepted = _grown(record.accepted, (PROMPT + name for name in catalog.prompts))
            is_listed = catalog.advertised.capabilities and not record.awaits_caller
            awaits = record.awaits_prompts and not is_listed
            record = replace(record, accepted=accepted, awaits_prompts=awaits)
        if identity is None:
            removed = _grown(record.removed, record.common) - tools
            record = replace(
                record, common=tools, personal=record.personal - tools, removed=removed
            )
        else:
            own = tools - record.common - record.removed
            record = replace(record, personal=_grown(record.personal, own))
        prompts = _grown(record.prompts if identity else frozenset(), catalog.prompts)
        schemes = _grown(record.schemes, catalog.uris.schemes, MAX_SCHEMES)
        new = _new_tools(record, catalog, identity)
        record = replace(record, prompts=prompts, schemes=schemes, new=new)
        return self._settled(backend, catalog.settings, record)

    def configured(self) -> "History":
        """After a start or a reload: a prefix, a lock or an entry may have changed."""
        history = self
        for backend, settings in self.settings.backends.items():
            if record := history.records.get(backend):
                history = history._settled(backend, settings, record)
            elif (locked := self.locked.get(backend)) is not None:
                lists = AdvertisedLists(tools=[{"name": name} for name in locked])
                history = history.listed(BackendCatalog(backend, settings, lists, locked))
        return history

    def accepting(self, backend: str, own_names: Collection[str]) -> "History":
        record = self.records[backend]
        new = {name: tool for name, tool in record.new.items() if name not in own_names}
        accepted = record.accepted.union(own_names)
        return self.with_record(backend, replace(record, accepted=accepted, new=new))

    def unused_names(self, backend: str) -> list[str]:
        """The names that a backend owns, and under which it offers nothing."""
        settings = self.settings.backends.get(backend)
        used = self._claims(backend, settings, self.of(backend)) if settings else ({}, {})
        kinds: tuple[NameKind, ...] = "tool_names", "prompt_names"
        owned = (
            name
            for kind, names in zip(kinds, used, strict=True)
            for name, owner in self.owners(kind).items()
            if owner == backend and name not in names
        )
        return sorted(set(owned))

    def releasing(self, backend: str) -> "History":
        """Its unused names go to the first backends that want them."""
        history, unused = self, set(self.unused_names(backend))
        lineage, others = self.of(backend).lineage, self.settings.backends.keys() - {backend}
        for name, record in self.records.items():
            if record.lineage == lineage and name not in others:
                tools, prompts = record.tool_names - unused, record.prompt_names - unused
                freed = replace(record, tool_names=tools, prompt_names=prompts)
                history = history.with_record(name, freed)
        return history.configured()

    def _first_record(self, catalog: BackendCatalog) -> BackendRecord:
        backend, tools = catalog.backend, catalog.definitions.keys()
        program, command = program_digest(catalog.settings), _command_digest(catalog.settings)
        lineage, replaced = backend, {}
        for name, old in sorted(self.records.items()):
            present = self.settings.backends.get(name)
            if present:  # Its name may have gone to another program.
                if program in old.programs and program != program_digest(present):
                    replaced[name] = old
            elif old.programs[-1:] == (program,):
                lineage, replaced[name] = old.lineage, old
            elif old.command == command or 0 < len(old.common) <= 2 * len(old.common & tools):
                replaced[name] = old
        if not replaced:
            awaits = not tools and catalog.settings.is_personal
            accepted = _grown(frozenset(), tools)
            return BackendRecord(
                lineage, accepted=accepted, awaits_caller=awaits, awaits_prompts=True
            )
        olds = replaced.values()
        return BackendRecord(
            lineage,
            predecessors=frozenset(replaced).union(*(old.predecessors for old in olds)),
            prefixes=frozenset[str]().union(*(old.prefixes for old in olds)),
            accepted=frozenset[str]().union(*(old.accepted for old in olds)),
            new={name: tool for old in olds for name, tool in old.new.items()},
        )

    def _settled(self, backend: str, settings: Backend, record: BackendRecord) -> "History":
        """With this record, brought up to date with the backend's settings."""
        catalog = BackendCatalog(backend, settings, AdvertisedLists(), self.locked.get(backend))
        accepted = _grown(record.accepted, filter(catalog.reviewed, record.offered))
        program = program_digest(settings)
        if not record.common and record.programs[-1:] not in ((), (program,)):
            record = replace(record, personal=frozenset())  # Those were the old program's.
        tools, prompts = self.with_record(backend, record)._claims(backend, settings, record)
        record = replace(
            record,
            programs=(*(p for p in record.programs if p != program), program)[-MAX_PROGRAMS:],
            command=_command_digest(settings),
            prefixes=record.prefixes | {settings.prefix},
            tool_names=_grown(record.tool_names, tools),
            prompt_names=_grown(record.prompt_names, prompts),
            accepted=accepted,
            new={name: tool for name, tool in record.new.items() if name not in accepted},
        )
        return self.with_record(backend, record)

    def _claims(
        self, backend: str, settings: Backend, record: BackendRecord
    ) -> tuple[Collection[str], Collection[str]]:
        """The names that clients see for a backend's tools, and for its prompts."""
        tools, prompts = Names(self.owners("tool_names")), Names(self.owners("prompt_names"))
        tools.add(backend, settings.prefix, self.locked.get(backend, record.offered))
        prompts.add(backend, settings.prefix, record.prompts)
        return tools.origins, prompts.origins


def _new_tools(
    record: BackendRecord, catalog: BackendCatalog, identity: str | None
) -> dict[str, NewTool]:
    """The record's new tools, with those of this list, and without those that have left it."""
    tools = catalog.acceptable
    new = {n: each for n, each in record.new.items() if n in tools or each.identity != identity}
    for name in sorted(tools.keys() - record.accepted):
        if name not in new and len(new) < MAX_NEW and len(name) <= LONGEST_NAME:
            new[name] = NewTool(description_of(tools[name]), identity, not catalog.settings.tools)
        elif name in new and identity is None:
            new[name] = replace(new[name], identity=None)
    return new


def description_of(definition: Json) -> str:
    return str(definition.get("description", ""))[:LONGEST_DESCRIPTION]


def _grown(names: frozenset[str], more: Iterable[str], most: int = MAX_NAMES) -> frozenset[str]:
    fitting = (name for name in more if name not in names and len(name) <= LONGEST_NAME)
    return names.union(islice(fitting, max(0, most - len(names))))


def _command_digest(settings: Backend) -> str:
    """A bridge's command is the same for every file, so its program stands for it."""
    if len(settings.tools) < len(list(settings.entries())):
        return program_digest(settings)
    return hashlib.sha256(encode(settings.command)).hexdigest()


def why_new(backend: str, own_name: str) -> str:
    """Why a new tool is withheld, with the command that ends it."""
    command = shlex.join(["mtlsgw", "accept", f"{backend}/{own_name}"])
    return f"it is new, so rules and denies may miss it; check them, then run `{command}`"
