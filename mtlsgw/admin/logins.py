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


async def needs(visit: AdminRequest, order: BackendBody) -> Json:
    return {"backend": order.backend, "secrets": _names(visit, order.backend)}


async def login(visit: AdminRequest, order: LoginBody) -> Json:
    if unknown := sorted(set(order.secrets) - set(_names(visit, order.backend))):
        raise Refused(Reason.BAD_REQUEST, f"{order.backend} takes no secret named {unknown[0]!r}.")
    async with visit.act("login", order.backend, secrets=sorted(order.secrets)):
        for name, value in order.secrets.items():
            await _secrets(visit).set_for_user(visit.caller, name, value, order.backend)
        _retire_child(visit, order.backend)
    return {"backend": order.backend, "secrets": sorted(order.secrets)}


async def logout(visit: AdminRequest, order: BackendBody) -> Json:
    names, secrets = _names(visit, order.backend), _secrets(visit)
    async with visit.act("logout", order.backend):
        removed = [
            n for n in names if await secrets.remove_for_user(visit.caller, n, order.backend)
        ]
        _retire_child(visit, order.backend)
    return {"backend": order.backend, "secrets": removed}


def _names(visit: AdminRequest, backend: str) -> list[str]:
    settings = visit.runtime.settings.backends.get(backend)
    if settings and may_reach(visit.caller, backend, settings) and settings.uses("user-secret"):
        return sorted(settings.uses("user-secret"))
    message = f"No backend {backend!r} that you may use takes a secret of yours."
    raise Refused(Reason.NOT_FOUND, message)


def _secrets(visit: AdminRequest) -> Secrets:
    return Secrets(visit.runtime.snapshot.config, visit.runtime.store, visit.runtime.keys)


def _retire_child(visit: AdminRequest, backend: str) -> None:
    """So that the very next call has the new value."""
    pool = visit.runtime.supervisor.pools.get(backend)
    if slot := pool and pool.slots.get(visit.caller.key):
        slot.forgive()
        if slot.child:
            slot.child.retire()
