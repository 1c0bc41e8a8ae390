"""Whether the gateway and its backends work. The monitor, status and the console all ask here."""

import time
from weakref import WeakKeyDictionary

import trio

from mtlsgw.admin.catalog import new_tools_of
from mtlsgw.backends.health import RECENT_MINUTES
from mtlsgw.backends.pool import Pool
from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.catalog.history import History, why_new
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Refused
from pki.names import counted

MOST_NAMED = 20  # Withheld tools of one backend. The rest are only counted.
TOOLS_PER_TURN = 16  # Looked at before other tasks get the loop.

# Why each tool is withheld, by its name. A catalog never changes, so this is found once.
_withheld: WeakKeyDictionary[BackendCatalog, dict[str, str]] = WeakKeyDictionary()


def unready(runtime: Runtime) -> str | None:
    """Why no call could succeed now. One bad backend is no such reason."""
    if not runtime.ready or runtime.stopping:
        return "stopping" if runtime.stopping else "starting"
    if not runtime.audit.healthy:
        return "the audit log cannot be written"
    try:
        runtime.store.good_for(runtime.settings.limits.store_outage)
    except Refused:
        return "the store cannot be reached"
    return runtime.snapshot.trust.lockout(time.time())


async def backend_reports(runtime: Runtime) -> list[Json]:
    """Each backend's state, as `GET /api/v1/status` gives it."""
    history = runtime.supervisor.history.current
    return [
        _report(pool, history, await _withheld_tools(pool, history))
        | _package(runtime, name)
        | {"denials": runtime.supervisor.denials.recent(name, pool.backend.settings)}
        for name, pool in list(runtime.supervisor.pools.items())
    ]


def _package(runtime: Runtime, backend: str) -> Json:
    release = runtime.supervisor.package_of(backend)
    return {"package": release and {"name": release.name, "version": release.version}}


def _report(pool: Pool, history: History, withheld: dict[str, str]) -> Json:
    backend, health, state, now = pool.backend, pool.backend.health, pool.state, time.monotonic()
    catalogs = _catalogs(pool) if pool.traits.needs_caller else [*filter(None, [backend.catalog])]
    served = max((len(_served(each, withheld)) for each in catalogs), default=None)
    if state == "ready":
        state = health.state(now)
    if withheld and not _serves_any(pool, history):
        state = "failing"
    elif withheld and state == "ready":
        state = "degraded"
    calls, errors = health.recent(now)
    share = f"{errors:,} of {counted(calls, 'call')} in {RECENT_MINUTES} minutes"
    if health.in_a_row > errors:
        share = f"The newest {counted(health.in_a_row, 'call')}"
    error = backend.last_error
    return {
        "name": backend.name,
        "state": state,
        "shared": backend.settings.shared,
        "tools": served,
        "withheld": len(withheld),
        "withheld_tools": [{"tool": n, "why": withheld[n]} for n in sorted(withheld)[:MOST_NAMED]],
        "children": pool.running,
        "recent": {
            "minutes": RECENT_MINUTES,
            "calls": calls,
            "errors": errors,
            "errors_in_a_row": health.in_a_row,
            "summary": f"{share} ended in errors",
            "last_error": health.last_error if errors or health.in_a_row else None,
        },
        "calls": health.calls,
        "errors": health.errors,
        "failures": backend.failures,
        "last_error": error and {"time": error.time, "why": error.why, "stderr": error.stderr},
    }


def _catalogs(pool: Pool) -> list[BackendCatalog]:
    return [*filter(None, [*(slot.catalog for slot in pool.all_slots()), pool.backend.catalog])]


def _served(catalog: BackendCatalog, withheld: dict[str, str]) -> list[str]:
    return [name for name in catalog.definitions.keys() - withheld if not catalog.disabled(name)]


def _serves_any(pool: Pool, history: History) -> bool:
    new = _new_tools(pool, history)
    return any(_served(each, new | _withheld.get(each, {})) for each in _catalogs(pool))


def _new_tools(pool: Pool, history: History) -> dict[str, str]:
    new = (each for each in new_tools_of(pool, history) if each["withheld_from"] == "everyone")
    return {each["tool"]: why_new(each["backend"], each["tool"]) for each in new}


async def _withheld_tools(pool: Pool, history: History) -> dict[str, str]:
    """Those of the common catalog, and of each identity that has a catalog of its own."""
    found = _new_tools(pool, history)
    for catalog in _catalogs(pool):
        if catalog not in _withheld:
            _withheld[catalog] = await _find_withheld(catalog)
        found |= _withheld[catalog]
    return found


async def _find_withheld(catalog: BackendCatalog) -> dict[str, str]:
    found = {}
    for number, (name, definition) in enumerate(catalog.definitions.items()):
        tool = Tool(catalog.backend, catalog.settings, definition)
        if not catalog.disabled(name) and (why := catalog.withheld(name) or tool.config_error):
            found[name] = why
        if number % TOOLS_PER_TURN == 0:
            await trio.lowlevel.checkpoint()
    return found
