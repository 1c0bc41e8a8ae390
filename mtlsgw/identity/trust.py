"""Which certificates the gateway accepts, and whether a caller is still valid.

`identify` verifies a certificate once and returns a `Caller`. Validity changes with time, so every
request calls `refresh`, which reads any changed CRL or block, and then `check`.
"""

import logging
import math
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

import trio
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.identity import expiries, publishing
from mtlsgw.identity.blocks import SEEN, Blocklist
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.certificates import check_gateway, load_authorities, read_caller, refusing
from mtlsgw.identity.crls import Crls
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Settings
from mtlsgw.store.store import Store
from pki import chains, revocation
from pki.durations import DAY
from pki.errors import UserError
from pki.pem import read_certificates
from pki.verify import format_time

if TYPE_CHECKING:
    from mtlsgw.identity.oauth import Tokens

log = logging.getLogger(__name__)

RECENT_CALLERS = 1024  # Kept beyond those that connections hold.
FOLLOW_SECONDS = 0.2  # Open streams learn of a change with no request to prompt it.
RETRY_SECONDS = 2


class Trust:
    """One configuration's CAs, with the CRLs and blocks in force. A reload builds a new one."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._authorities = load_authorities(settings)
        self.authorities = self._authorities.certificates
        self._callers: WeakValueDictionary[bytes, Caller] = WeakValueDictionary()
        self._recent: deque[Caller] = deque(maxlen=RECENT_CALLERS)
        # Until when each caller is valid, if nothing changes. Any change empties it.
        self._valid_until: WeakKeyDictionary[Caller, float] = WeakKeyDictionary()
        self._crls = Crls(settings.trust.crl, self.authorities, store, self._valid_until.clear)
        self.blocklist = Blocklist(store, self._valid_until.clear)
        self._expiries = expiries.of_authorities(self.authorities)
        self._server = []
        with suppress(UserError):  # The TLS context reports this file, once.
            self._server = [*read_certificates(settings.tls.cert)[:1]]
        self._expiries += [expiries.of_certificate("server", each) for each in self._server]
        self._logged: dict[str, float] = {}
        self._behind_since = math.inf  # When a change in the store first could not be read,
        self._why_behind = ""  # and why.
        self.tokens: Tokens | None = None

    @classmethod
    async def load(cls, settings: Settings, store: Store, previous: "Trust | None" = None) -> Self:
        trust = cls(settings, store)
        await trust.start(previous)
        return trust

    async def start(self, previous: "Trust | None" = None) -> None:
        """Read the CRLs and blocks. This saves any newer CRL in the store.

        A missing CRL is no error here: callers are refused, and `publish` can bring one.
        """
        if previous:
            self.blocklist.unrecorded |= previous.blocklist.unrecorded
            self._logged = dict(previous._logged)
        if oauth := self._settings.oauth:
            from mtlsgw.identity.oauth import Tokens  # Others need no JOSE library in memory.

            self.tokens = Tokens(oauth, previous.tokens if previous else None)
        try:
            await self._crls.start(previous._crls if previous else None)
            await self.blocklist.sync()
        except Refused as refusal:
            raise UserError(f"cannot read CRLs and blocks in the store: {refusal.detail}") from None

    def identify(self, leaf_der: bytes, now: float) -> Caller:
        """Verify a certificate's chain and grant, or refuse. This does not check revocation."""
        caller = self._callers.get(leaf_der)
        if caller is None or not caller.not_before <= now <= caller.not_after:
            caller = read_caller(leaf_der, self._authorities, self._settings, now)
            self._callers[leaf_der] = caller
            self._recent.append(caller)
            self.blocklist.unrecorded.add(caller)
        return caller

    async def refresh(self) -> None:
        """Bring CRLs and blocks up to date. No checkpoint, unless something has changed."""
        store, blocks = self._store, self.blocklist
        try:
            while store.is_behind() or self._crls.is_behind() or blocks.blocks_changed.is_set():
                await store.catch_up()
                if self._crls.is_behind():
                    await self._crls.catch_up()
                if blocks.blocks_changed.is_set():
                    await blocks.catch_up()
                if not store.is_behind():  # Else this node was paused while it read them.
                    break
        except Refused as refusal:
            self._behind_since = min(self._behind_since, time.time())
            self._why_behind = str(refusal.detail)
            self._valid_until.clear()
            raise
        self._behind_since = math.inf

    def check(self, caller: Caller, now: float) -> None:
        """Refuse a caller who is expired, revoked or blocked, or if that cannot be known."""
        if not caller.not_before <= now <= self._valid_until.get(caller, -math.inf):
            self.check_as_known(caller, now)
            self.blocklist.check_restored(caller)
            informed = self._informed_until(now)
            self._valid_until[caller] = min(
                caller.not_after, self._check_crls(caller.chain, now), informed
            )

    def _informed_until(self, now: float) -> float:
        """Until when the known blocks and CRLs count as current, if the store stays away."""
        outage = self._settings.limits.store_outage
        until = min(now + self._store.good_for(outage), self._behind_since + outage)
        if until <= now:
            message = "This gateway cannot read who has been blocked or revoked. Try again later."
            raise Refused(Reason.STORE_UNAVAILABLE, message)
        return until

    def check_as_known(self, caller: Caller, now: float) -> None:
        """Check dates, revocations and blocks as far as they are known, however stale that is.

        Alone, this serves only `publish`, which is what brings a fresh CRL.
        """
        with refusing():
            if not set(caller.chain[1:]) <= set(self.authorities):  # From before a reload.
                raise chains.unknown_issuer(caller.chain[0])
            chains.check_dates(caller.chain, now)
            if caller.chain:
                revocation.check_not_revoked(caller.chain, self._crls.current.newest)
        _check_period(caller, now)
        for grant in caller.grants:
            check_gateway(grant, self._settings.name)
        self.blocklist.check(caller)

    def _check_crls(self, chain: chains.Chain, now: float) -> float:
        for authority in chain[1:]:
            self._crls.check_present(authority)
        with refusing():
            return revocation.check_crls_current(chain, self._crls.current.newest, now)

    async def publish(self, crls: bytes, certificates: bytes) -> dict[str, Any]:
        """Verify and adopt uploaded CRLs and renewed certificates. Returns the report."""
        report = publishing.PublishReport()
        if not (crls or certificates):
            report.errors.append("the upload is empty; give `mtlsgw publish` the CA's folder")
        if crls:
            await publishing.publish_crls(crls, self._crls, report)
        if certificates:
            await self._publish_renewals(certificates, report)
        return report.conclude()

    async def _publish_renewals(self, data: bytes, report: publishing.PublishReport) -> None:
        renewals = []
        for leaf in await trio.to_thread.run_sync(publishing.read_leaves, data, report):
            await trio.lowlevel.checkpoint()
            try:
                renewals.append(self._verify_renewal(leaf.public_bytes(Encoding.DER)))
                report.add_renewal(renewals[-1])
            except Refused as refusal:
                report.add_refused(leaf, refusal)
        await self._store.transact(lambda r: publishing.save_renewals(r, renewals), lock=SEEN)
        await self.blocklist.catch_up()

    async def renewal_for(self, caller: Caller) -> bytes | None:
        """The chain of a newer published certificate for the caller's key, as PEM."""
        await self.blocklist.catch_up()
        saved = await self._store.transact(lambda r: publishing.saved_renewals(r, caller))
        candidates = [caller]
        for der in saved:
            with suppress(Refused):
                candidates.append(self._verify_renewal(der))
        if len(candidates) == 1 or (newest := max(candidates, key=publishing.recency)) is caller:
            return None
        return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in newest.chain[:-1])

    def _verify_renewal(self, der: bytes) -> Caller:
        now = time.time()
        renewal = read_caller(der, self._authorities, self._settings, now)
        self.check_as_known(renewal, now)
        return renewal

    def expiries(self) -> list[expiries.Expiry]:
        return [*map(expiries.of_crl, self._crls.current.newest.values()), *self._expiries]

    def lockout(self, now: float) -> str | None:
        """Why no caller at all could get in."""
        if self._behind_since < math.inf:
            return f"blocks and CRLs cannot be brought up to date: {self._why_behind}"
        if self.blocklist.unconfirmed:
            return "a restore waits for `mtlsgw confirm`"
        for noun, certificates in (("CA", self.authorities), ("server certificate", self._server)):
            if why := expiries.why_none_is_current(noun, certificates, now):
                return why
        for authority in self.authorities:
            with suppress(Refused), refusing():
                chains.check_dates((authority,), now)
                self._check_crls((authority, authority), now)  # As for a certificate it issued.
                return None
        return "there is no current CRL"

    def warnings(self, now: float) -> list[str]:
        known = self._crls.current.newest
        return [
            *(
                revocation.missing_crl_message(ca)
                for ca in self.authorities
                if chains.holder_id(ca) not in known
            ),
            *self._crls.problems(),
            *([str(waiting)] if (waiting := self.blocklist.unconfirmed) else ()),
            *([problem] if (problem := self.tokens and self.tokens.issuer.problem) else ()),
            *(expiry.describe(now) for expiry in self.expiries() if now >= expiry.warn_from),
        ]

    async def run(self) -> None:
        """Follow CRLs, blocks and the token issuer in the background, and log warnings."""
        async with trio.open_nursery() as tasks:
            for url in self._crls.urls:
                tasks.start_soon(self._crls.poll, url, self._settings.trust.poll)
            if self.tokens:
                tasks.start_soon(self.tokens.issuer.run)
            tasks.start_soon(self._follow_blocks)
            tasks.start_soon(self._follow_crls)
            while True:
                self._log_warnings(time.time())
                await trio.sleep(RETRY_SECONDS)
                await self._crls.retry()

    # Two tasks, so that reading blocks is not held up by a large CRL. Errors show in `refresh`.
    async def _follow_blocks(self) -> None:
        while True:
            await trio.sleep(FOLLOW_SECONDS)
            with suppress(Refused):
                await self.blocklist.catch_up()

    async def _follow_crls(self) -> None:
        try:
            while True:
                await trio.sleep(FOLLOW_SECONDS)
                with suppress(Refused):
                    await self._crls.catch_up()
                await self._crls.save()
        finally:  # A revocation that has just been fetched must outlast a stop.
            with trio.move_on_after(RETRY_SECONDS, shield=True):
                await self._crls.save()

    def _log_warnings(self, now: float) -> None:
        """Log each when it appears, and again daily for as long as it holds."""
        self._logged = {text: self._logged.get(text, 0) for text in self.warnings(now)}
        for text, last in self._logged.items():
            if now - last >= DAY:
                log.warning("%s", text)
                self._logged[text] = now


def _check_period(caller: Caller, now: float) -> None:
    """Check the caller's own dates. A token can end before its delegate's certificate does."""
    if now > caller.not_after and caller.token:
        raise Refused(Reason.INVALID_TOKEN, f"The token expired {format_time(caller.not_after)}.")
    if now > caller.not_after:
        raise Refused(Reason.EXPIRED, f"The credential expired {format_time(caller.not_after)}.")
    if now < caller.not_before:
        message = f"The credential is not valid before {format_time(caller.not_before)}."
        raise Refused(Reason.NOT_YET_VALID, message)
