"""Each person's own secrets for a backend. They go in, and nothing here gives them out."""

import msgspec

from mtlsgw.admin.request import AdminRequest
from mtlsgw.policy.grants import may_reach
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.secrets.broker import Secrets


class BackendBody(msgspec.Struct, forbid_unknown_fields=True):
    backend: str


class LoginBody(BackendBody):
    secrets: dict[str, str]


async def needs(request: AdminRequest, order: BackendBody) -> Json:
    return {"backend": order.backend, "secrets": _names(request, order.backend)}


async def login(request: AdminRequest, order: LoginBody) -> Json:
    if unknown := sorted(set(order.secrets) - set(_names(request, order.backend))):
        raise Refused(Reason.BAD_REQUEST, f"{order.backend} takes no secret named {unknown[0]!r}.")
    async with request.change("login", order.backend, secrets=sorted(order.secrets)):
        for name, value in order.secrets.items():
            await _secrets(request).set_for_user(request.caller, name, value, order.backend)
        _restart_session(request, order.backend)
    return {"backend": order.backend, "secrets": sorted(order.secrets)}


async def logout(request: AdminRequest, order: BackendBody) -> Json:
    names, secrets = _names(request, order.backend), _secrets(request)
    async with request.change("logout", order.backend):
        removed = [
            n for n in names if await secrets.remove_for_user(request.caller, n, order.backend)
        ]
        _restart_session(request, order.backend)
    return {"backend": order.backend, "secrets": removed}


def _names(request: AdminRequest, backend: str) -> list[str]:
    settings = request.runtime.settings.backends.get(backend)
    if settings and may_reach(request.caller, backend, settings) and settings.uses("user-secret"):
        return sorted(settings.uses("user-secret"))
    message = f"No backend {backend!r} that you may use takes a secret of yours."
    raise Refused(Reason.NOT_FOUND, message)


def _secrets(request: AdminRequest) -> Secrets:
    return Secrets(request.runtime.snapshot.config, request.runtime.store, request.runtime.keys)


def _restart_session(request: AdminRequest, backend: str) -> None:
    """So that the very next call has the new value."""
    pool = request.runtime.supervisor.pools.get(backend)
    if slot := pool and pool.slots.get(request.caller.key):
        slot.restart()
