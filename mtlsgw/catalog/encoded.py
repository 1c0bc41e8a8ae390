"""Callers' tool lists as JSON, built in short steps and kept for as long as their views."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgspec import Raw

from mtlsgw.catalog.listing import listed
from mtlsgw.catalog.view import CallerView
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.client_side import legacy_tools
from mtlsgw.protocol.messages import encode

MAX_KEPT_BYTES = 64 * 2**20


@dataclass
class _ToolList:
    json: Raw


class ToolLists:
    """Each view's list, for modern and for legacy clients. Equal lists share one copy."""

    def __init__(self) -> None:
        self._by_view = WeakKeyDictionary[CallerView, dict[bool, _ToolList]]()
        self._by_text = WeakValueDictionary[bytes, _ToolList]()
        self._by_tool = WeakKeyDictionary[Tool, dict[bool, bytes]]()

    def build(self, view: CallerView, modern: bool) -> Iterator[None]:
        """Yields after each tool, so that other work can run in between. Then call `get`."""
        yield from view.find_usable()
        parts = []
        for tool in view.usable:
            if modern in self._by_view.get(view, ()):  # Perhaps by another request, meanwhile.
                return
            parts.append(self._definition(view, tool, modern))
            yield
        text = b"[%b]" % b",".join(parts)
        if sum(map(len, self._by_text)) > MAX_KEPT_BYTES:
            self._by_view.clear()
        shared = self._by_text.setdefault(text, _ToolList(Raw(text)))
        self._by_view.setdefault(view, {})[modern] = shared

    def get(self, view: CallerView, modern: bool) -> Raw:
        return self._by_view[view][modern].json

    def _definition(self, view: CallerView, tool: Tool, modern: bool) -> bytes:
        """A tool without rules is the same for every caller, so its text is kept."""
        kept = {} if tool.has_rules else self._by_tool.setdefault(tool, {})
        if modern not in kept:
            definition = listed(view.caller, tool, view.merged.settings.name)
            kept[modern] = encode(definition if modern else legacy_tools([definition])[0])
        return kept[modern]
