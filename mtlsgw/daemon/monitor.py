"""The monitor port: plain HTTP, read-only, and with no identity in anything that it says."""

import socket
import time
from collections.abc import Iterator
from itertools import accumulate

import msgspec
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from mtlsgw.admin.health import backend_reports, unready
from mtlsgw.gateway import routes
from mtlsgw.gateway.http import Receive, Scope, Send
from mtlsgw.gateway.observer import LATENCY_BUCKETS
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.transport.server import Link, Server

MAX_CONNECTIONS = 64
# Prometheus sees no increase in a series that begins at 1, so these begin at 0.
ALERTED_ON: dict[tuple[str, str, str, Reason | None], int] = {
    ("", "", "refused", reason): 0 for reason in (Reason.REVOKED, Reason.BLOCKED)
}


class MonitorPort:
    """The connection handler: no TLS, and nothing to count."""

    def context(self) -> None: ...
    def connected(self, link: Link) -> None: ...
    def disconnected(self, peer: object) -> None: ...
    def rejected(self, address: str, refusal: Refused, claimed_name: str | None) -> None: ...


class GatewayCollector(Collector):
    """Reads the gateway's metrics at each scrape."""

    def __init__(self, runtime: Runtime, server: Server) -> None:
        self._runtime, self._server = runtime, server
        self.backends: list[Json] = []  # Set before each scrape, since reading them can wait.

    def collect(self) -> Iterator[Metric]:
        yield from (self._requests(), self._latency(), *self._backends(), *self._expiries())
        runtime, verifier = self._runtime, self._runtime.verifier
        unverified = time.time() - (verifier.verified or runtime.started)
        for name, about, value in (
            ("ready", "1 while /readyz answers 200.", not unready(runtime)),
            ("connections", "Open connections.", self._server.open_connections),
            ("buffered_bytes", "Requests and results in memory.", runtime.accounts.buffered),
            ("reload_ok", "0 from a failed reload until one succeeds.", not runtime.reload.error),
            ("store_ok", "0 while a fleet's store is away.", not runtime.store.last_error),
            ("audit_unshipped", "Records not yet in a fleet's store.", runtime.audit.unshipped),
            ("audit_ok", "0 while the audit log cannot be written.", runtime.audit.healthy),
            ("audit_free_bytes", "Room on the audit log's disk.", runtime.audit.free_bytes()),
            ("audit_damaged", "Damage that nobody has accepted.", len(verifier.unaccepted)),
            ("audit_unverified_seconds", "Since the whole log was verified.", unverified),
            (
                "trust_warnings",
                "As in `mtlsgw status`.",
                len(runtime.snapshot.trust.warnings(time.time())),
            ),
        ):
            yield GaugeMetricFamily(f"mtlsgw_{name}", about, value)

    def _requests(self) -> Metric:
        labels = ["method", "tool", "outcome", "reason"]
        family = CounterMetricFamily("mtlsgw_requests", "Requests, by their end.", labels=labels)
        counts = {**ALERTED_ON, **self._runtime.observer.requests}
        for (method, tool, outcome, reason), count in counts.items():
            family.add_metric([method, tool, outcome, str(reason or "")], count)
        return family

    def _latency(self) -> Metric:
        about = "From the decision's record to the backend's reply."
        family = HistogramMetricFamily("mtlsgw_call_duration_seconds", about, labels=["backend"])
        bounds = [*(str(float(bound)) for bound in LATENCY_BUCKETS), "+Inf"]
        for backend, latency in self._runtime.observer.latency.items():
            buckets = list(zip(bounds, accumulate(latency.counts), strict=True))
            family.add_metric([backend], buckets, latency.total)
        return family

    def _backends(self) -> Iterator[Metric]:
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        families = [
            kind(f"mtlsgw_{name}", about, labels=["backend"])
            for kind, name, about in (
                (gauge, "backend_up", "0 while starting or failing; absent while untried."),
                (gauge, "backend_withheld_tools", "Tools that it offers, but nobody is served."),
                (gauge, "children", "Running child processes."),
                (counter, "backend_restarts", "Children that failed, and so have to be restarted."),
                (counter, "backend_calls", "Tool calls that it answered, or failed to."),
                (counter, "backend_errors", "Those that got an error, or no answer."),
            )
        ]
        for each in self.backends:
            up = {"starting": 0, "failing": 0, "untried": None}.get(each["state"], 1)
            now = up, each["withheld"], each["children"]
            totals = each["failures"], each["calls"], each["errors"]
            for family, value in zip(families, (*now, *totals), strict=True):
                if value is not None:
                    family.add_metric([each["name"]], value)
        yield from families

    def _expiries(self) -> tuple[Metric, ...]:
        by = ["kind", "subject"]
        about = "Time left for each CRL, CA and the gateway's own certificate."
        left = GaugeMetricFamily("mtlsgw_expiry_seconds", about, labels=by)
        about = "How long before that end the warnings begin; less for what is short-lived."
        notice = GaugeMetricFamily("mtlsgw_expiry_notice_seconds", about, labels=by)
        latest_first = sorted(self._runtime.snapshot.trust.expiries(), key=lambda e: -e.not_after)
        for labels, each in {(e.kind, e.subject): e for e in latest_first}.items():
            left.add_metric(labels, each.not_after - time.time())
            notice.add_metric(labels, each.not_after - each.warn_from)
        return left, notice


async def serve_monitor(runtime: Runtime, server: Server, sockets: list[socket.socket]) -> None:
    registry, collector = CollectorRegistry(), GatewayCollector(runtime, server)
    registry.register(collector)
    ProcessCollector(registry=registry)

    async def page(method: str, path: str) -> tuple[int, bytes]:
        match routes.find(routes.MONITOR, "GET" if method == "HEAD" else method, path).handler:
            case "healthz":
                return 200, b"ok\n"
            case "readyz":
                why = unready(runtime)
                return (503, f"not ready: {why}\n".encode()) if why else (200, b"ready\n")
            case "metrics":
                collector.backends = await backend_reports(runtime)
                return 200, generate_latest(registry)
        return 404, b"GET /healthz, /readyz or /metrics\n"

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        status, body = await page(scope["method"], scope["path"])
        kind = (b"content-type", b"text/plain; version=0.0.4; charset=utf-8")
        headers = [kind, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    limits = msgspec.structs.replace(runtime.settings.limits, total_connections=MAX_CONNECTIONS)
    await Server(app, MonitorPort(), lambda: limits).serve(sockets)
