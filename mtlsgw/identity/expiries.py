"""When CRLs, CAs and the server's certificate expire, when to warn, and what to do about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from cryptography import x509

from pki.chains import REPLACE_CA, holder_id, validity
from pki.durations import DAY
from pki.revocation import RENEW_CRL, Revocations
from pki.verify import format_time, label

Kind = Literal["crl", "ca", "server"]
NOUNS = {"crl": "the CRL of", "ca": "the CA", "server": "the gateway's certificate"}
# How long before an expiry to warn. A CA needs the most notice: no leaf outlives its CA, so new
# leaves get shorter from one leaf's lifetime before its end.
NOTICE_SECONDS = {"crl": 30 * DAY, "ca": 180 * DAY, "server": 30 * DAY}
REMEDIES = {
    "crl": RENEW_CRL,
    "ca": REPLACE_CA,
    "server": "run `mtlsgw-ca renew HOST`, copy the renewal over `tls.cert` and reload the gateway",
}


@dataclass(frozen=True, slots=True)
class Expiry:
    """Something that expires. Its fields appear in the admin API's status."""

    kind: Kind
    subject: str
    not_after: float
    mend: str  # The remedy: what the operator should do.
    warn_from: float

    def describe(self, now: float) -> str:
        verb = "expired" if now > self.not_after else "expires"
        return (
            f'{NOUNS[self.kind]} "{self.subject}" {verb} {format_time(self.not_after)}; {self.mend}'
        )


def of_certificate(kind: Kind, certificate: x509.Certificate) -> Expiry:
    return _expiry(kind, label(certificate.subject), *validity((certificate,)))


def of_authorities(authorities: Iterable[x509.Certificate]) -> list[Expiry]:
    """One Expiry for each CA. Of several certificates for one CA, the last to expire counts."""
    last = {holder_id(ca): ca for ca in sorted(authorities, key=lambda c: c.not_valid_after_utc)}
    return [of_certificate("ca", ca) for ca in last.values()]


def of_crl(crl: Revocations) -> Expiry:
    return _expiry("crl", crl.issuer_label, crl.this_update, crl.next_update)


def why_none_is_current(
    noun: str, certificates: Iterable[x509.Certificate], now: float
) -> str | None:
    periods = [validity((each,)) for each in certificates]
    if any(start <= now <= end for start, end in periods):
        return None
    if starts := [start for start, _ in periods if now < start]:
        return f"the {noun} is not valid before {format_time(min(starts))}; check the clock"
    return f"there is no current {noun}"


def _expiry(kind: Kind, quoted: str, start: float, end: float) -> Expiry:
    # At most a third of its life, or something short-lived would warn from its first day.
    notice = min(NOTICE_SECONDS[kind], (end - start) / 3)
    return Expiry(kind, quoted[1:-1], end, REMEDIES[kind], end - notice)
