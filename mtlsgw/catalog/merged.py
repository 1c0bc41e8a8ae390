"""All backends' tools and prompts, under the names that clients see. The same for every caller."""

from collections.abc import Iterator, Sequence

from mtlsgw.catalog.backend import PROMPT, BackendCatalog
from mtlsgw.catalog.history import History, why_new
from mtlsgw.catalog.names import Names, Origin
from mtlsgw.policy.grants import deniable_names
from mtlsgw.policy.selectors import glob_matches
from mtlsgw.policy.tool import Tool
from mtlsgw.settings.model import Settings
from pki.grant import Kind, Selector


class MergedCatalog:
    """Finds the tool behind a name, under one configuration. Tools are built on first use."""

    def __init__(
        self, settings: Settings, catalogs: Sequence[BackendCatalog], history: History | None = None
    ) -> None:
        """`catalogs` are in the configuration's order, without backends that have not listed."""
        self.settings, self.history = settings, history or History(settings)
        self.aliases = {backend: self.history.aliases(backend) for backend in settings.backends}
        self.backends = {catalog.backend: catalog for catalog in catalogs}
        self.tags = settings.defined_tags()
        self.tool_names = Names(self.history.owners("tool_names"))
        self.prompt_names = Names(self.history.owners("prompt_names"))
        for catalog in catalogs:
            self.tool_names.add(catalog.backend, catalog.settings.prefix, catalog.claimed_names)
            self.prompt_names.add(catalog.backend, catalog.settings.prefix, catalog.prompts)
        for backend in settings.backends.keys() - self.backends:  # It contests names while away.
            prefix, offered = settings.backends[backend].prefix, self.history.of(backend).offered
            self.tool_names.contested.update(prefix + own_name for own_name in offered)
        self._flow_tags = {tag for flow in settings.flows for tag in (flow.after, flow.then)}
        self._found: dict[str, Tool | str] = {}
        self._deniable: dict[str, set[str]] = {}
        self._namesakes: dict[Origin, Tool | str | None] = {}

    def find(self, name: str) -> Tool | str:
        """The tool, or why there is none, in words for the operator."""
        if name not in self.tool_names.origins:
            owner = self.tool_names.owners.get(name)
            kept = f"; it is kept for {owner}" if owner else ""
            return f"no backend serves a tool under this name{kept}"
        if name not in self._found:
            self._found[name] = self._build(name, *self.tool_names.origins[name])
        return self._found[name]

    def namesake(self, prompt: Origin) -> Tool | str | None:
        """The tool whose rules a prompt takes, or why that is not served. None if it has none."""
        if prompt not in self._namesakes:
            has_one = self.backends[prompt.backend].has_namesake(prompt.own_name)
            found = self._build(self.name_of(*prompt), *prompt) if has_one else None
            self._namesakes[prompt] = found
        return self._namesakes[prompt]

    def _build(self, name: str, backend: str, own_name: str) -> Tool | str:
        catalog = self.backends[backend]
        if source := catalog.disabled(own_name):
            return f"{source} disables it"
        if why := catalog.withheld(own_name):
            return why
        if self.history.is_withheld(catalog, own_name):
            return why_new(backend, own_name)
        tool = Tool(
            backend,
            catalog.settings,
            catalog.definitions[own_name],
            name=name,
            contested=name in self.tool_names.contested,
            flow_tags=self._flow_tags,
            aliases=self.aliases[backend],
        )
        return tool.config_error or tool

    def why_unaccepted(self, tool: Tool, denies: Sequence[Selector]) -> str | None:
        """Why a tool is withheld from a caller with these denies, if it is new to them."""
        return self._why_new(tool.backend, tool.own_name, denies)

    def why_prompt_unaccepted(self, prompt: Origin, denies: Sequence[Selector]) -> str | None:
        """The same for a prompt with no namesake tool."""
        backend, name = prompt.backend, PROMPT + prompt.own_name
        if self.history.is_withheld(self.backends[backend], name):
            return why_new(backend, name)
        return self._why_new(backend, name, denies)

    def _why_new(self, backend: str, own_name: str, denies: Sequence[Selector]) -> str | None:
        is_new = self.history.is_new(self.backends[backend], own_name)
        if is_new and any(self.bears_on(deny, backend) for deny in denies):
            return why_new(backend, own_name)
        return None

    def bears_on(self, deny: Selector, backend: str) -> bool:
        """Whether a deny is on this backend, or on anything that it has or once had."""
        names, settings = (
            (backend, *self.aliases[backend].backends),
            self.settings.backends[backend],
        )
        if deny.kind is Kind.TAG:
            return deny.value in settings.defined_tags()
        if deny.kind is not Kind.TOOL or "/" in deny.value:
            return any(glob_matches(deny.value.partition("/")[0], name) for name in names)
        if backend not in self._deniable:
            record = self.history.of(backend)
            self._deniable[backend] = {
                shown
                for own_name in record.accepted | record.offered
                for name in names
                for shown in deniable_names(name, settings.prefix, self.aliases[backend], own_name)
            }
        return deny.value in self._deniable[backend]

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
