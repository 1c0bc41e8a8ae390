"""Seeing how the gateway is, and what an administrator can do about it."""

import time
from dataclasses import asdict

import msgspec

from mtlsgw.admin.audit import verification
from mtlsgw.admin.catalog import catalog_warnings
from mtlsgw.admin.health import backend_reports, unready
from mtlsgw.admin.identities import list_blocks
from mtlsgw.admin.renames import rename_warnings
from mtlsgw.admin.request import AdminRequest
from mtlsgw.protocol.messages import GATEWAY_INFO, Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.heartbeat import repair_warnings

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
        blocks, readable = await list_blocks(request), True
        warnings += await runtime.store.transact(repair_warnings)
        warnings += await catalog_warnings(runtime)
        warnings += await rename_warnings(runtime.supervisor.history.current, runtime.store)
    except Refused as refusal:  # Status matters most when something is down.
        blocks, readable = [], False
        warnings.append(f"the store is unavailable: {refusal.detail}")
    return {
        "gateway": runtime.settings.name,
        "version": GATEWAY_INFO["version"],
        "started": runtime.started,
        "unready": unready(runtime),
        "config": runtime.snapshot.config.digest,
        "reload": asdict(runtime.reload),
        "audit": {"healthy": runtime.audit.healthy, "free_bytes": runtime.audit.free_bytes()},
        "verification": await verification(request),
        "backends": await backend_reports(runtime),
        "expiries": [asdict(expiry) for expiry in trust.expiries()],
        "blocks": blocks,
        "blocks_readable": readable,
        "warnings": warnings,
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
        supervisor.pools[body.backend].backend.restarted = time.time()
        return {"backend": body.backend, "children": children}
