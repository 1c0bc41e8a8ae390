"""The allowed-tools certificate extension: a Grant to and from strict DER.

asn1/MtlsgwAllowedTools.asn1 defines the format, and docs/reference/extension.md the rules beyond
it. Encoding and decoding check the same rules, and an extension that breaks any of them is refused
as a whole.
"""

import enum
import re
from collections.abc import Iterable
from typing import Annotated, Literal

from cryptography import x509
from cryptography.hazmat import asn1

from pki.errors import UserError
from pki.grant import Access, Flags, Grant, Kind, Role, Selector
from pki.names import check_text

ATTRIBUTE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
DELEGATE_ATTRIBUTES = (("delegate", "true"), ("delegate", "false"))

VERSION = 1
MAX_BYTES = 32768  # Leaves room for a chain in the 64 KiB that some TLS stacks allow a message.


class MalformedGrant(UserError):
    """The extension breaks a rule, so it grants nothing."""


# Rules for a grant


def check_grant(grant: Grant) -> None:
    """Raise UserError if the grant breaks a rule that its ASN.1 type cannot express."""
    for selector in (*grant.allow, *grant.deny, *grant.approves):
        _check_selector(selector)
    _check_attributes(grant.attributes)
    for gateway in grant.gateways:
        check_text(gateway, "a gateway's name")


def check_delegate(grant: Grant) -> None:
    """Refuse any spelling of the `delegate` attribute but `delegate=true` or `delegate=false`.

    If `delegate=yes` were read as false, the holder could use its rights without a person's token.
    """
    for name, value in grant.attributes:
        if name.lower() == "delegate" and (name, value.lower()) not in DELEGATE_ATTRIBUTES:
            raise UserError(f"the attribute {name}={value:.80} is unclear; write delegate=true")


def _check_selector(selector: Selector) -> None:
    value = selector.value
    check_text(value, f"the {selector.kind} selector")
    if selector.kind is Kind.TOOL:
        _check_tool(value)
    elif selector.kind is Kind.TAG and "*" in value:
        raise UserError(f"the tag {value!r:.80} has a wildcard; name each tag in full")
    elif value != "*" and selector.kind is not Kind.TAG and re.search(r"[*/]", value):
        raise UserError(
            f"{selector.kind} are granted by backend, and {value!r:.80} is not a backend's name;"
            " write one name, or * for every backend"
        )


def _check_tool(value: str) -> None:
    backend, slash, tool = value.partition("/")
    if not slash and "*" in value:
        raise UserError(
            f"the tool {value!r:.80} has a wildcard but no backend; write BACKEND/{value:.80},"
            f" or */{value:.80} for every backend"
        )
    if slash and not (backend and tool):
        raise UserError(f"the tool {value!r:.80} is incomplete; write BACKEND/TOOL or BACKEND/*")


def _check_attributes(attributes: tuple[tuple[str, str], ...]) -> None:
    seen = set()
    for name, value in attributes:
        if not ATTRIBUTE_NAME.fullmatch(name):
            raise UserError(
                f"{name!r:.80} cannot name an attribute; start with a letter, and use only"
                " letters, digits, '_', '.' and '-'"
            )
        if name == "name":
            raise UserError("the attribute 'name' is the identity's own name; choose another")
        if name in seen:
            raise UserError(f"the attribute {name!r:.80} appears twice; give it one value")
        check_text(value, f"the value of attribute {name:.80}")
        seen.add(name)


# Encoding and decoding

_Selector = (
    asn1.Variant[str, Literal["tool"]]
    | Annotated[asn1.Variant[str, Literal["tag"]], asn1.Explicit(0)]
    | Annotated[asn1.Variant[str, Literal["resources"]], asn1.Explicit(1)]
    | Annotated[asn1.Variant[str, Literal["prompts"]], asn1.Explicit(2)]
)


@asn1.sequence
class _Attribute:
    name: str
    value: str


@asn1.sequence
class _AllowedTools:
    version: int
    allow: list[_Selector]
    deny: Annotated[list[_Selector] | None, asn1.Explicit(0)]
    access: Annotated[asn1.BitString | None, asn1.Explicit(1)]
    attributes: Annotated[list[_Attribute] | None, asn1.Explicit(2)]
    gateways: Annotated[list[str] | None, asn1.Explicit(3)]
    approves: Annotated[list[_Selector] | None, asn1.Explicit(4)]
    roles: Annotated[asn1.BitString | None, asn1.Explicit(5)]


def encode(grant: Grant) -> bytes:
    """The extension's value. Raises UserError for a grant that is malformed or too large."""
    check_grant(grant)
    message = _AllowedTools(
        version=VERSION,
        allow=_variants(grant.allow),
        deny=_variants(grant.deny) or None,
        access=None if grant.access is None else _bits(grant.access),
        attributes=[_Attribute(name=name, value=value) for name, value in grant.attributes] or None,
        gateways=list(grant.gateways) or None,
        approves=_variants(grant.approves) or None,
        roles=_bits(grant.roles) if grant.roles else None,
    )
    der = asn1.encode_der(message)
    _check_size(der)
    return der


def decode(der: bytes) -> Grant:
    """The grant in an extension's value. Raises MalformedGrant."""
    try:
        _check_size(der)
        _check_version(der)
        grant = _as_grant(asn1.decode_der(_AllowedTools, der))
        check_grant(grant)
    except ValueError as error:
        message = "the allowed-tools extension is not the DER of an AllowedTools value"
        raise MalformedGrant(message) from error
    except UserError as error:
        raise MalformedGrant(f"the allowed-tools extension is unusable: {error}") from None
    return grant


def read_grant(certificate: x509.Certificate, oid: str) -> Grant | None:
    """The certificate's grant, or None if it has no such extension. Raises MalformedGrant."""
    wanted = x509.ObjectIdentifier(oid)
    try:
        extension = certificate.extensions.get_extension_for_oid(wanted)
    except x509.ExtensionNotFound:
        return None
    except (ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType) as error:
        raise MalformedGrant(f"the certificate's extensions cannot be read: {error}") from None
    return decode(extension.value.public_bytes())


def _check_size(der: bytes) -> None:
    if len(der) > MAX_BYTES:
        raise UserError(
            f"the grant takes {len(der):,} bytes, and the limit is {MAX_BYTES:,};"
            " grant by tag or by BACKEND/* rather than tool by tool"
        )


def _check_version(der: bytes) -> None:
    """Check the version alone, since a later one may have fields that we cannot parse."""
    fields = asn1.decode_der(list[asn1.TLV], der)
    if fields and (version := fields[0].parse(int)) != VERSION:
        number = f"version {version}" if abs(version) < 1000 else "an unknown version"
        raise UserError(f"it has {number}, and this release reads only version {VERSION}")


def _as_grant(message: _AllowedTools) -> Grant:
    if [] in (message.deny, message.attributes, message.gateways, message.approves):
        raise UserError("an optional list is present but empty")
    return Grant(
        allow=_selectors(message.allow),
        deny=_selectors(message.deny or ()),
        access=None if message.access is None else _flags(Access, message.access),
        attributes=tuple((each.name, each.value) for each in message.attributes or ()),
        gateways=tuple(message.gateways or ()),
        approves=_selectors(message.approves or ()),
        roles=Role(0) if message.roles is None else _flags(Role, message.roles),
    )


def _variants(selectors: Iterable[Selector]) -> list[_Selector]:
    return [asn1.Variant(selector.value, selector.kind.value) for selector in selectors]


def _selectors(variants: Iterable[_Selector]) -> tuple[Selector, ...]:
    return tuple(Selector(Kind(variant.tag), variant.value) for variant in variants)


def _bits(flags: enum.Flag) -> asn1.BitString:
    """Bit 0 is the high bit of the first byte, and DER drops trailing zeros (X.690, 11.2.2)."""
    if not flags:
        return asn1.BitString(b"", 0)
    return asn1.BitString(bytes([_reverse_bits(flags.value)]), 8 - flags.value.bit_length())


def _flags(kind: type[Flags], bits: asn1.BitString) -> Flags:
    first_byte = int.from_bytes(bits.as_bytes()[:1])
    flags = kind(_reverse_bits(first_byte) & (~kind(0)).value)
    if _bits(flags) != bits:
        raise UserError(f"its {kind.__name__.lower()} bits include an unknown or trailing zero bit")
    return flags


def _reverse_bits(byte: int) -> int:
    return int(f"{byte:08b}"[::-1], 2)
