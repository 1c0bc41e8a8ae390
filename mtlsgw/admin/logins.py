"""Each person's own secrets for a backend. They go in, and nothing here gives them out."""

import msgspec

from mtlsgw.admin.renames import renames
from mtlsgw.admin.request import AdminRequest
from mtlsgw.policy.grants import may_reach
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.secrets.broker import Secrets


class BackendBody(msgspec.Struct, forbid_unknown_fields=True):
    """The backend that a login is for."""

    backend: str


class LoginBody(BackendBody):
    """The caller's own secrets for that backend, by name."""

    secrets: dict[str, str]


async def needs(request: AdminRequest, body: BackendBody) -> Json:
    return {"backend": body.backend, "secrets": _names(request, body.backend)}


async def login(request: AdminRequest, body: LoginBody) -> Json:
    if unknown := sorted(set(body.secrets) - set(_names(request, body.backend))):
        raise Refused(Reason.BAD_REQUEST, f"{body.backend} takes no secret named {unknown[0]!r}.")
    async with request.change("login", body.backend, secrets=sorted(body.secrets)):
        for name, value in body.secrets.items():
            await _secrets(request).set_for_user(request.caller, name, value, body.backend)
        _restart_session(request, body.backend)
    return {"backend": body.backend, "secrets": sorted(body.secrets)}


async def logout(request: AdminRequest, body: BackendBody) -> Json:
    """It covers the backend's earlier names too, or a move would bring the login back."""
    names, secrets = _names(request, body.backend), _secrets(request)
    history = request.runtime.supervisor.history.current
    earlier = [old for old, new in renames(history) if new == body.backend]
    async with request.change("logout", body.backend, earlier=earlier):
        backends = [body.backend, *earlier]
        removed = [n for n in names if await secrets.remove_for_user(request.caller, n, *backends)]
        _restart_session(request, body.backend)
    return {"backend": body.backend, "secrets": removed}


def _names(request: AdminRequest, backend: str) -> list[str]:
    settings = request.runtime.settings.backends.get(backend)
    if settings and may_reach(request.caller, backend, settings) and settings.uses("user-secret"):
        return sorted(settings.uses("user-secret"))
    message = f"No backend {backend!r} that you may use takes a secret of yours."
    raise Refused(Reason.NOT_FOUND, message)


def _secrets(request: AdminRequest) -> Secrets:
    return Secrets(request.runtime.snapshot.config, request.runtime.store, request.runtime.keys)


def _restart_session(request: AdminRequest, backend: str) -> None:
    """Replace the caller's session, so that the very next call has the new value."""
    pool = request.runtime.supervisor.pools.get(backend)
    if slot := pool and pool.slots.get(request.caller.key):
        slot.restart()
