"""Who gets through the handshake, and what both sides are told when one does not."""

import ssl
from datetime import UTC, datetime, timedelta

import pytest
import trio
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mtlsgw.protocol.refusals import Reason
from mtlsgw.transport.tls import server_context
from pki.errors import UserError
from tests.transport.rig import eventually, read_to_end

NOW, DAY = datetime.now(UTC), timedelta(days=1)


def issue(ca, name="mallory", **options):
    return ca.issue_cert("client.example", common_name=name, **options)


def for_servers_only(ca):
    key = ec.generate_private_key(ec.SECP256R1())
    cert = x509.CertificateBuilder(
        issuer_name=x509.load_pem_x509_certificate(ca.cert_pem.bytes()).subject,
        subject_name=x509.Name.from_rfc4514_string("CN=mallory"),
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(2020, 1, 1),
        not_valid_after=datetime(2999, 1, 1),
    ).add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    signer = serialization.load_pem_private_key(ca.private_key_pem.bytes(), None)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key_pem = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    return trustme.LeafCert(key_pem, cert.sign(signer, hashes.SHA256()).public_bytes(pem), [])


async def alert_for(rig, context):
    """Under TLS 1.3 a refused client learns of it at its first read."""
    with pytest.raises(trio.BrokenResourceError) as caught:
        stream = await rig.tls(context=context)
        await stream.send_all(b"POST /echo HTTP/1.1\r\nhost: gw\r\n\r\n" + bytes(100_000))
        await stream.receive_some()
    await eventually(lambda: rig.handler.rejections)
    assert rig.handler.links == rig.app.started == []
    return caught.value.__cause__.reason


REFUSED = {
    Reason.NO_CERTIFICATE: (lambda ca: None, "CERTIFICATE_REQUIRED"),
    Reason.UNKNOWN_CA: (lambda ca: issue(trustme.CA()), "UNKNOWN_CA"),
    Reason.EXPIRED: (lambda ca: issue(ca, not_after=NOW - DAY), "CERTIFICATE_EXPIRED"),
    Reason.NOT_YET_VALID: (lambda ca: issue(ca, not_before=NOW + DAY), "BAD_CERTIFICATE"),
    Reason.WRONG_USAGE: (for_servers_only, "UNSUPPORTED_CERTIFICATE"),
}


@pytest.mark.parametrize("reason", REFUSED)
async def test_a_refused_client_gets_the_alert_and_the_handler_the_reason(
    serve, certificates, reason
):
    make, alert = REFUSED[reason]
    leaf = make(certificates.ca)
    async with serve() as rig:
        assert (await alert_for(rig, certificates.client(leaf))).endswith(alert)
    ((address, refusal, name),) = rig.handler.rejections
    assert (address, refusal.reason, name) == ("127.0.0.1", reason, leaf and "mallory")


async def test_a_claimed_name_cannot_forge_a_log_line(serve, certificates):
    async with serve() as rig:
        await alert_for(rig, certificates.client(issue(trustme.CA(), "a\nb\x1b[2J")))
    assert rig.handler.rejections[0][2] == "a?b?[2J"


async def test_handshakes_at_once_do_not_mix_up_their_names(serve, certificates):
    async def knock(name):
        await read_to_end(await rig.tls(context=certificates.client(issue(foreign, name))))

    foreign, names = trustme.CA(), [f"client-{n}" for n in range(10)]
    async with serve() as rig, trio.open_nursery() as clients:
        for name in names:
            clients.start_soon(knock, name)
    assert sorted(name for _, _, name in rig.handler.rejections) == names


async def test_tls_1_2_is_refused(serve, certificates):
    context = certificates.client(certificates.alice)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    async with serve() as rig:
        assert (await alert_for(rig, context)).endswith("PROTOCOL_VERSION")
    assert "TLS 1.3" in rig.handler.rejections[0][1].message


async def test_plain_http_and_a_distrustful_client_are_explained(serve):
    async with serve() as rig:
        async with await rig.tcp() as stream:
            await stream.send_all(b"GET / HTTP/1.1\r\n\r\n")
            await read_to_end(stream)
        command = ["curl", "-s", "--noproxy", "*", rig.url]
        assert (await trio.run_process(command, check=False)).returncode
        await eventually(lambda: len(rig.handler.rejections) == 2)
    assert "https://" in rig.handler.rejections[0][1].message
    assert "does not trust" in rig.handler.rejections[1][1].message


async def test_a_stalled_handshake_is_ended_and_a_port_probe_is_not_recorded(serve):
    async with serve(handshake=0.2) as rig:
        probe, stalled = await rig.tcp(), await rig.tcp()
        await stalled.send_all(b"\x16\x03\x01")
        assert await read_to_end(probe) == await read_to_end(stalled) == b""
    assert [refusal.message for _, refusal, _ in rig.handler.rejections] == [
        "the client stalled in the TLS handshake"
    ]


async def test_garbage_after_the_handshake_ends_only_that_connection(serve):
    async with serve() as rig:
        stream = await rig.tls()
        await stream.transport_stream.send_all(b"\x17\x03\x03\x00\x20" + bytes(32))
        await read_to_end(stream)
        await rig.assert_serving()


async def test_the_link_has_the_leaf_of_a_chain(serve, certificates):
    leaf = issue(certificates.ca.create_child_ca())
    async with serve() as rig:
        await rig.tls(context=certificates.client(leaf))
        await eventually(lambda: rig.handler.links)
    der = ssl.PEM_cert_to_DER_cert(leaf.cert_chain_pems[0].bytes().decode())
    assert rig.handler.links[0].certificate == der


async def test_a_port_may_ask_for_no_certificate(serve, certificates):
    async with serve() as rig:
        rig.handler.tls = server_context(certificates.cert, certificates.key, None)
        await rig.tls(context=certificates.client(None))
        await eventually(lambda: rig.handler.links)
    assert rig.handler.links[0].certificate is None


def as_der(pem):
    if b"CERTIFICATE" in pem:
        return x509.load_pem_x509_certificate(pem).public_bytes(serialization.Encoding.DER)
    return serialization.load_pem_private_key(pem, None).private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@pytest.mark.parametrize(
    "save", [lambda pem: b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"), lambda pem: b"hi\n" + pem]
)
def test_files_as_people_save_them(certificates, tmp_path, save):
    (tmp_path / "cert").write_bytes(save(certificates.cert.read_bytes()))
    (tmp_path / "key").write_bytes(save(certificates.key.read_bytes()))
    context = server_context(tmp_path / "cert", tmp_path / "key", certificates.authorities)
    assert context.verify_mode == ssl.CERT_REQUIRED


def with_passphrase(pem):
    return serialization.load_pem_private_key(pem, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"secret"),
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (None, "cannot read"),
        (as_der, "not a private key in PEM"),
        (with_passphrase, "has a passphrase"),
        (lambda _: trustme.CA().private_key_pem.bytes(), "does not belong"),
        (lambda _: trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes(), "not belong"),
    ],
)
def test_an_unusable_key_is_explained(certificates, tmp_path, spoil, words):
    if spoil:
        (tmp_path / "key").write_bytes(spoil(certificates.key.read_bytes()))
    (tmp_path / "cert").write_bytes(as_der(certificates.cert.read_bytes()))
    with pytest.raises(UserError, match=words):
        server_context(tmp_path / "cert", tmp_path / "key", certificates.authorities)


def test_no_authority_is_an_error_and_not_open_access(certificates):
    with pytest.raises(UserError, match=r"trust\.ca"):
        server_context(certificates.cert, certificates.key, [])
