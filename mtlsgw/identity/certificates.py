"""Verifying a client certificate and turning it into a Caller.

These checks depend only on the certificate and the configuration, so they are not repeated on each
request. Revocation and blocks are checked in `trust`.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from cryptography import x509
from cryptography.x509.oid import NameOID

from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Settings
from pki import verify
from pki.chains import Authorities, key_bytes, validity
from pki.errors import UserError
from pki.extension import check_delegate, read_grant
from pki.grant import Grant
from pki.names import check_name
from pki.pem import read_certificates


@contextmanager
def refusing() -> Iterator[None]:
    """Turn a failed certificate check into a refusal with the reason of the same name."""
    try:
        yield
    except verify.Unverified as error:
        text = str(error)
        raise Refused(Reason(error.fault), f"{text[0].upper()}{text[1:]}.") from None


def load_authorities(settings: Settings) -> Authorities:
    """Read the CA certificates in `trust.ca`. Raises UserError if any is unusable."""
    files = {c: path for path in settings.trust.ca for c in read_certificates(path)}
    if not files:
        raise UserError("`trust.ca` is empty; list the ca.pem that `mtlsgw-ca init` wrote")
    authorities = Authorities(files)
    if authorities.problems:
        problems = authorities.problems.items()
        raise UserError("\n".join(f"trust.ca: {files[c]}: {problem}" for c, problem in problems))
    return authorities


def read_caller(der: bytes, authorities: Authorities, settings: Settings, now: float) -> Caller:
    """Verify a certificate's chain, usage, name, grant and gateway. Raises Refused."""
    with refusing(), verify.parsing("the certificate"):
        leaf = x509.load_der_x509_certificate(der)
        # The chain first: until it is verified, every field of the leaf is the peer's own claim.
        chain = authorities.chain_for(leaf, now)
        verify.check_client_usage(leaf)
        name = _read_name(leaf)
    grant = _read_grant(leaf, settings.trust.oid)
    check_gateway(grant, settings.name)
    not_before, not_after = validity(chain)
    return Caller(
        name=name,
        grants=(grant,),
        attributes=dict(grant.attributes),
        chain=chain,
        serial=f"{leaf.serial_number:x}",
        key_id=hashlib.sha256(key_bytes(leaf) + name.encode()).hexdigest()[:32],
        not_before=not_before,
        not_after=not_after,
    )


def check_gateway(grant: Grant, name: str | None) -> None:
    """Refuse a grant that is limited to other gateways than the one named `name`."""
    if grant.gateways and name not in grant.gateways:
        this = f"is named {name}; `mtlsgw-ca issue --gateway {name}` makes one for it"
        raise Refused(
            Reason.WRONG_GATEWAY,
            f"The certificate is valid only at {', '.join(grant.gateways)}, and this gateway "
            f"{this if name else 'has no `name` in its configuration'}.",
        )


def _read_name(leaf: x509.Certificate) -> str:
    names = [str(a.value) for a in leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    try:
        if len(names) != 1:
            raise UserError(f"its subject has {len(names)} common names; issue it with one")
        check_name(names[0])
    except UserError as error:
        raise Refused(Reason.BAD_CERTIFICATE, f"The certificate names nobody: {error}.") from None
    return names[0]


def _read_grant(leaf: x509.Certificate, oid: str) -> Grant:
    try:
        if grant := read_grant(leaf, oid):
            check_delegate(grant)
    except UserError as error:
        message = f"The certificate grants nothing: {error}. `mtlsgw-ca issue` makes a valid one."
        raise Refused(Reason.MALFORMED_GRANT, message) from None
    if grant is None:
        raise Refused(
            Reason.NO_GRANT,
            f"The certificate has no allowed-tools extension ({oid}); "
            f"`mtlsgw-ca issue NAME --tools ...` makes one that has.",
        )
    return grant
