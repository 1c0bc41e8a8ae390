"""Whether the gateway and its backends work. The monitor, status and the console all ask here."""

import time
from weakref import WeakKeyDictionary

import trio

from mtlsgw.admin.catalog import new_tools_of
from mtlsgw.backends.health import RECENT_MINUTES, CallHealth
from mtlsgw.backends.pool import Pool
from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.catalog.history import History, why_new
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Refused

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
        _report(pool, runtime.observer.health[name], await _withheld_tools(pool, history))
        for name, pool in list(runtime.supervisor.pools.items())
    ]


def _report(pool: Pool, health: CallHealth, withheld: dict[str, str]) -> Json:
    backend, state, now = pool.backend, pool.state, time.monotonic()
    if health.is_failing(now):
        state = "failing"
    elif state == "ready" and (withheld or health.has_many_errors(now)):
        state = "degraded"
    calls, errors = health.recent(now)
    error, catalog = backend.last_error, backend.catalog
    names = catalog.definitions.keys() - withheld if catalog else ()
    return {
        "name": backend.name,
        "state": state,
        "shared": backend.settings.shared,
        "tools": sum(not catalog.disabled(name) for name in names) if catalog else None,
        "withheld": len(withheld),
        "withheld_tools": [{"tool": n, "why": withheld[n]} for n in sorted(withheld)[:MOST_NAMED]],
        "children": pool.running,
        "recent": {
            "minutes": RECENT_MINUTES,
            "calls": calls,
            "errors": errors,
            "last_error": health.last_error if errors else None,
        },
        "failures": backend.failures,
        "last_error": error and {"time": error.time, "why": error.why, "stderr": error.stderr},
    }


async def _withheld_tools(pool: Pool, history: History) -> dict[str, str]:
    """Those of the common catalog, and of each identity that has a catalog of its own."""
    new = (each for each in new_tools_of(pool, history) if each["withheld_from"] == "everyone")
    found = {each["tool"]: why_new(each["backend"], each["tool"]) for each in new}
    for catalog in filter(
        None, [*(slot.catalog for slot in pool.all_slots()), pool.backend.catalog]
    ):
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
