"""What will run out, when to start saying so, and what mends it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from cryptography import x509

from pki.chains import REPLACE_CA, holder_id, validity
from pki.durations import DAY
from pki.revocation import RENEW_CRL, Revocations
from pki.verify import label, moment

Kind = Literal["crl", "ca", "server"]
NOUNS = {"crl": "the CRL of", "ca": "the CA", "server": "the gateway's certificate"}
# A CA's is the longest: leaves are cut short from one leaf's lifetime before its end.
NOTICE_SECONDS = {"crl": 30 * DAY, "ca": 180 * DAY, "server": 30 * DAY}
MENDS = {
    "crl": RENEW_CRL,
    "ca": REPLACE_CA,
    "server": "run `mtlsgw-ca renew HOST`, copy the renewal over `tls.cert` and reload the gateway",
}


@dataclass(frozen=True, slots=True)
class Expiry:
    kind: Kind
    subject: str
    not_after: float
    mend: str
    warn_from: float

    def describe(self, now: float) -> str:
        verb = "expired" if now > self.not_after else "expires"
        return f'{NOUNS[self.kind]} "{self.subject}" {verb} {moment(self.not_after)}; {self.mend}'


def of_certificate(kind: Kind, certificate: x509.Certificate) -> Expiry:
    return _expiry(kind, label(certificate.subject), *validity((certificate,)))


def of_authorities(authorities: Iterable[x509.Certificate]) -> list[Expiry]:
    """A CA that was certified again lasts as long as its last certificate."""
    last = {holder_id(ca): ca for ca in sorted(authorities, key=lambda c: c.not_valid_after_utc)}
    return [of_certificate("ca", ca) for ca in last.values()]


def of_crl(crl: Revocations) -> Expiry:
    return _expiry("crl", crl.issuer_label, crl.this_update, crl.next_update)


def _expiry(kind: Kind, quoted: str, start: float, end: float) -> Expiry:
    # What is short-lived by design would otherwise warn from its first day.
    notice = min(NOTICE_SECONDS[kind], (end - start) / 3)
    return Expiry(kind, quoted[1:-1], end, MENDS[kind], end - notice)
