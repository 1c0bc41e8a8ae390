"""The callers' views, kept until the catalog changes."""

from collections.abc import Callable

from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.catalog.history import History
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.view import CallerView
from mtlsgw.identity.caller import Caller

MAX_VIEWS = 4096


class ViewCache:
    """Keeps each caller's view. Its owner calls `clear` when the history or a catalog changes."""

    def __init__(
        self,
        history: Callable[[], History],
        catalogs: Callable[[Caller], tuple[BackendCatalog, ...]],
        on_new_caller: Callable[[Caller], None],
    ) -> None:
        self._history, self._catalogs, self._on_new_caller = history, catalogs, on_new_caller
        self._views: dict[Caller, CallerView] = {}
        self._merged: dict[tuple[BackendCatalog, ...], MergedCatalog] = {}

    def of(self, caller: Caller) -> CallerView:
        if (view := self._views.get(caller)) is None:
            if len(self._views) >= MAX_VIEWS:
                self.clear()
            self._on_new_caller(caller)
            catalogs, history = self._catalogs(caller), self._history()
            if catalogs not in self._merged:
                self._merged[catalogs] = MergedCatalog(history.settings, catalogs, history)
            view = self._views[caller] = CallerView(caller, self._merged[catalogs])
        return view

    def clear(self, only: Caller | None = None) -> None:
        """Forget every view, or only those of one identity."""
        if only:
            self._views = {c: view for c, view in self._views.items() if c.key != only.key}
            in_use = {self._catalogs(caller) for caller in self._views}
            self._merged = {key: self._merged[key] for key in in_use}
        else:
            self._views, self._merged = {}, {}
