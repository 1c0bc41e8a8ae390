"""Seeing how the gateway is, and what an administrator can do about it."""

import time
from dataclasses import asdict

import msgspec

from mtlsgw.admin.identities import list_blocks
from mtlsgw.admin.request import AdminRequest
from mtlsgw.backends.pool import Pool
from mtlsgw.protocol.messages import GATEWAY_INFO, Json
from mtlsgw.protocol.refusals import Reason, Refused

UPLOAD_LIMIT = 128 * 2**20  # Room for a CRL of a million entries.


class PublishBody(msgspec.Struct, forbid_unknown_fields=True):
    """CRLs and renewed certificates, as PEM."""

    crls: bytes = b""
    certificates: bytes = b""


class RestartBody(msgspec.Struct, forbid_unknown_fields=True):
    """The backend whose children are to be replaced."""

    backend: str


async def status(request: AdminRequest) -> Json:
    runtime, trust = request.runtime, request.runtime.snapshot.trust
    warnings = [*trust.warnings(time.time()), *runtime.store.warnings(), *runtime.audit.warnings()]
    warnings += runtime.supervisor.warnings()
    try:
        blocks = await list_blocks(request)
    except Refused as refusal:  # Status matters most when something is down.
        blocks, warnings = [], [*warnings, f"the store is unavailable: {refusal.detail}"]
    return {
        "gateway": runtime.settings.name,
        "version": GATEWAY_INFO["version"],
        "started": runtime.started,
        "config": runtime.snapshot.config.digest,
        "reload": asdict(runtime.reload),
        "audit": {"healthy": runtime.audit.healthy, "free_bytes": runtime.audit.free_bytes()},
        "backends": [_backend(pool) for pool in runtime.supervisor.pools.values()],
        "expiries": [asdict(expiry) for expiry in trust.expiries()],
        "blocks": blocks,
        "warnings": warnings,
    }


def _backend(pool: Pool) -> Json:
    backend = pool.backend
    return {
        "name": backend.name,
        "state": pool.state,
        "shared": backend.settings.shared,
        "tools": len(backend.catalog.advertised.tools) if backend.catalog else None,
        "children": pool.running,
        "failures": backend.failures,
        "last_error": backend.last_error and asdict(backend.last_error),
    }


async def publish(request: AdminRequest) -> Json:
    body = await request.body(PublishBody, UPLOAD_LIMIT)
    async with request.change("publish", None):
        return await request.runtime.snapshot.trust.publish(body.crls, body.certificates)


async def restart(request: AdminRequest, body: RestartBody) -> Json:
    supervisor = request.runtime.supervisor
    async with request.change("restart", body.backend):
        if body.backend not in supervisor.pools:
            message = (
                f"There is no backend {body.backend!r}; there are: {', '.join(supervisor.pools)}."
            )
            raise Refused(Reason.NOT_FOUND, message)
        children = supervisor.pools[body.backend].running
        supervisor.restart(body.backend)
        return {"backend": body.backend, "children": children}
