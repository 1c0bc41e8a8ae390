"""The part of the merged catalog that one caller may see and use."""

from collections.abc import Iterator
from functools import cached_property

from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.catalog.listing import impossible_argument, listed, passing_trials
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.names import Origin
from mtlsgw.catalog.resources import ResourceRouter
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.calls import beyond_ceiling, within_ceilings
from mtlsgw.policy.grants import Grants
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import quoted
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Kind


class CallerView:
    """Answers what one caller may use, by its grants. Each lookup returns or raises Refused.

    A tool is listed if and only if it can be called, because `_require_usable` decides both.
    """

    def __init__(self, caller: Caller, merged: MergedCatalog) -> None:
        """Refuses a caller who denies an undefined tag: that deny would silently match nothing."""
        self.caller, self.merged, self.grants = caller, merged, Grants(caller)
        for selector in self.grants.denies:
            if selector.kind is Kind.TAG and selector.value not in merged.tags:
                raise Refused(
                    Reason.UNKNOWN_TAG,
                    f"Your certificate denies the tag {quoted(selector.value)}, which this gateway"
                    " does not define. Ask the operator to define it, or for another certificate.",
                )
        self._usable: dict[str, tuple[Tool, str]] = {}
        self._unseen, self._found = iter(merged.tool_names.origins), list[Tool]()

    def tool(self, name: str) -> Tool:
        return self.granted(name)[0]

    def granted(self, name: str) -> tuple[Tool, str]:
        """The tool that the caller may call under this name, and the grant that allows it."""
        if usable := self._usable.get(name):
            return usable
        if isinstance(found := self.merged.find(name), str):
            raise _not_allowed(name, found)
        usable = self._usable[name] = found, self._require_usable(found)
        return usable

    def _require_usable(self, tool: Tool) -> str:
        """Refuse unless the tool is granted and some call to it could pass. Returns the grant."""
        granted, rule = self.grants.decide(tool)
        if not granted:
            raise _not_allowed(tool.name, rule)
        if why := self.merged.why_unaccepted(tool, self.grants.denies):
            raise _not_allowed(tool.name, why)
        if tool.has_rules and (name := impossible_argument(self.caller, tool)):
            why = f"no value of {quoted(name)} passes both its rules and the tool's own schema"
            raise _not_allowed(tool.name, why)
        if not tool.has_cases:
            if not within_ceilings(self.caller, tool, tool.usual.needs):
                raise beyond_ceiling(self.caller, tool, tool.usual)
        elif not passing_trials(self.caller, tool):
            message = f"Every call to {quoted(tool.name)} needs more access than you have."
            detail = "none of its cases lies within the grant's access and the backend's max_access"
            raise Refused(Reason.ACCESS_NOT_ALLOWED, message, detail=detail)
        return rule

    def prompt(self, name: str) -> tuple[BackendCatalog, str]:
        """The backend that has the prompt, and that backend's own name for it."""
        origin = self.merged.prompt_names.origins.get(name)
        if why := self._why_no_prompt(origin):
            message = f"There is no prompt {quoted(name)} that you may use."
            raise Refused(Reason.PROMPT_NOT_ALLOWED, message, detail=why)
        assert origin is not None
        return self.merged.backends[origin.backend], origin.own_name

    def _why_no_prompt(self, origin: Origin | None) -> str | None:
        """A prompt is not served if it is new, or its namesake tool is withheld or denied."""
        if origin is None or not self._covers(Kind.PROMPTS, origin.backend):
            return "no granted backend has it"
        why = tool = self.merged.namesake(origin)
        if tool is None:
            return self.merged.why_prompt_unaccepted(origin, self.grants.denies)
        if isinstance(tool, Tool):
            why = self.grants.denial(tool) or self.merged.why_unaccepted(tool, self.grants.denies)
        return f"for the tool of its name, {why}" if why else None

    def resource(self, uri: str) -> BackendCatalog:
        return self.resources.find(uri)

    @cached_property
    def resources(self) -> ResourceRouter:
        order, history = list(self.merged.settings.backends), self.merged.history
        away = (b for b in order if b not in self.merged.backends)
        schemes = {b: history.of(b).schemes for b in away if self._covers(Kind.RESOURCES, b)}
        return ResourceRouter(self.resource_backends, schemes, order, self.merged.backends)

    # What the caller's lists hold

    def find_usable(self) -> Iterator[None]:
        """Work out `usable`, and yield after each tool, so that other work can run in between."""
        for name in self._unseen:
            if isinstance(tool := self.merged.find(name), Tool) and self._is_usable(tool):
                self._found.append(tool)
            yield

    @property
    def usable(self) -> list[Tool]:
        for _ in self.find_usable():
            pass
        return self._found

    def _is_usable(self, tool: Tool) -> bool:
        try:
            self._require_usable(tool)
        except Refused:
            return False
        return True

    def tools(self) -> list[Json]:
        return [listed(self.caller, tool, self.merged.settings.name) for tool in self.usable]

    def prompts(self) -> list[Json]:
        return [
            {**self.merged.backends[origin.backend].prompts[origin.own_name], "name": name}
            for name, origin in self.merged.prompt_names.origins.items()
            if not self._why_no_prompt(origin)
        ]

    @cached_property
    def resource_backends(self) -> list[BackendCatalog]:
        return self._covered(Kind.RESOURCES)

    @cached_property
    def backends(self) -> list[BackendCatalog]:
        """The backends of which the caller may use anything."""
        used = {tool.backend for tool in self.usable}
        used |= {c.backend for c in self._covered(Kind.PROMPTS) + self.resource_backends}
        return [catalog for backend, catalog in self.merged.backends.items() if backend in used]

    def instructions(self) -> str | None:
        """Those backends' instructions for a model, under headings if there are several."""
        texts = {c.backend: text for c in self.backends if (text := c.advertised.instructions)}
        if len(texts) == 1:
            return texts.popitem()[1]
        return "\n\n".join(f"# {backend}\n\n{text}" for backend, text in texts.items())

    def _covered(self, kind: Kind) -> list[BackendCatalog]:
        return [c for c in self.merged.backends.values() if self._covers(kind, c.backend)]

    def _covers(self, kind: Kind, backend: str) -> bool:
        settings, aliases = self.merged.settings.backends[backend], self.merged.aliases[backend]
        return self.grants.cover(kind, backend, settings, aliases)


def _not_allowed(name: str, why: str) -> Refused:
    """The caller gets the same message whether or not the tool exists."""
    message = f"There is no tool {quoted(name)} that you may call."
    return Refused(Reason.TOOL_NOT_ALLOWED, message, detail=why)
