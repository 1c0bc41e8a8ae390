"""All backends' tools and prompts, under the names that clients see. The same for every caller."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.policy.selectors import qualified
from mtlsgw.policy.tool import Tool
from mtlsgw.settings.model import Settings


class Origin(NamedTuple):
    """The backend behind a name that clients see, and that backend's own name for the thing."""

    backend: str
    own_name: str


class Names:
    """Gives each tool, or each prompt, a unique name.

    Backends are added in the configuration's order. The first keeps a name, and later ones get
    their backend's name as a prefix. A name that more than one backend wanted is `contested`.
    """

    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}
        self.contested: set[str] = set()
        self.renamed: list[tuple[str, str]] = []  # The name wanted, and the name given.

    def add(self, backend: str, prefix: str, own_names: Iterable[str]) -> None:
        taken = []
        for own_name in own_names:
            if prefix + own_name in self.origins:
                taken.append(own_name)
            else:
                self.origins[prefix + own_name] = Origin(backend, own_name)
        for own_name in sorted(taken):
            self._rename(prefix + own_name, Origin(backend, own_name))

    def _rename(self, wanted: str, origin: Origin) -> None:
        shown = wanted
        while shown in self.origins:
            self.contested.add(shown)
            shown = qualified(origin.backend, shown)
        self.origins[shown] = origin
        self.renamed.append((wanted, shown))


class MergedCatalog:
    """Finds the tool behind a name, under one configuration. Tools are built on first use."""

    def __init__(self, settings: Settings, catalogs: Sequence[BackendCatalog]) -> None:
        """`catalogs` are in the configuration's order, without backends that have not listed."""
        self.settings = settings
        self.backends = {catalog.backend: catalog for catalog in catalogs}
        self.tags = settings.defined_tags()
        self.tool_names, self.prompt_names = Names(), Names()
        for catalog in catalogs:
            self.tool_names.add(catalog.backend, catalog.settings.prefix, catalog.claimed_names)
            self.prompt_names.add(catalog.backend, catalog.settings.prefix, catalog.prompts)
        self._flow_tags = {tag for flow in settings.flows for tag in (flow.after, flow.then)}
        self._found: dict[str, Tool | str] = {}

    def find(self, name: str) -> Tool | str:
        """The tool, or why there is none, in words for the operator."""
        if name not in self.tool_names.origins:
            return "no backend serves a tool under this name"
        if name not in self._found:
            self._found[name] = self._build(name)
        return self._found[name]

    def _build(self, name: str) -> Tool | str:
        backend, own_name = self.tool_names.origins[name]
        catalog = self.backends[backend]
        if why := catalog.withheld(own_name):
            return why
        tool = Tool(
            backend,
            catalog.settings,
            catalog.definitions[own_name],
            name=name,
            contested=name in self.tool_names.contested,
            flow_tags=self._flow_tags,
        )
        return tool.config_error or tool

    def name_of(self, backend: str, own_name: str) -> str:
        """The name under which clients see a backend's tool. Else `own_name` as it is."""
        origins = self.tool_names.origins.items()
        return next((name for name, origin in origins if origin == (backend, own_name)), own_name)

    def served(self) -> Iterator[Tool]:
        """Every tool that is not withheld."""
        found = map(self.find, self.tool_names.origins)
        return (tool for tool in found if isinstance(tool, Tool))

    def held(self) -> list[str]:
        """The tools of which some or all calls wait for approval."""
        return [tool.name for tool in self.served() if tool.may_hold]
