"""What keeps the store's secrets in, and a node that cannot read the store from serving on."""

import socket
import struct
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.daemon.loading import read_config
from mtlsgw.identity import blocks
from mtlsgw.identity.trust import Trust
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store import postgres
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.pem import read_certificates
from tests.fleet.rig import FLEET

SECRET = "hunter2hunter2"


def impostor(kind, body, connections=1):
    """The address of a server that gives one answer, and a future of what it is then sent."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(30)

    def answer():
        with listener.accept()[0] as client, suppress(ConnectionError):
            client.recv(4096)
            client.sendall(kind + struct.pack(">I", len(body) + 4) + body)
            return client.recv(4096)
        return b""

    def serve():
        with listener:
            return b"".join(answer() for _ in range(connections))

    address = f"127.0.0.1:{listener.getsockname()[1]}/x?sslmode=disable&gssencmode=disable"
    return address, ThreadPoolExecutor().submit(serve)


def test_an_unverified_server_is_not_sent_the_password():
    address, heard = impostor(b"R", struct.pack(">I", 3))  # Asks for it in clear.
    with pytest.raises(psycopg.OperationalError):
        postgres.connect(postgres.read_url(f"postgresql://me:{SECRET}@{address}"), deque())
    assert SECRET.encode() not in heard.result()


def test_a_full_server_is_no_proof_that_it_demands_a_certificate():
    address, _ = impostor(b"E", b"SFATAL\0C53300\0Msorry, too many clients already\0\0", 2)
    parameters = postgres.read_url(f"postgresql://me@{address}") | {"sslcert": "client.pem"}
    with pytest.raises(psycopg.OperationalError, match="too many clients"):
        postgres._demands_certificate(parameters)


def test_a_password_that_reads_as_a_port_is_not_quoted():
    with pytest.raises(UserError) as refused:
        postgres.read_url(f"postgresql://me:{SECRET}/x")
    assert SECRET not in str(refused.value)


def test_no_load_of_the_configuration_gives_a_backend_the_stores_secret(gateway):
    gateway.configure(**FLEET, backends={"b": gateway.backend(env={"DB": FLEET["store"]})})
    with pytest.raises(UserError, match="b may not have it"):
        read_config(gateway.config)


async def test_a_block_that_cannot_be_read_ends_open_calls_as_an_outage_does(gateway):
    gateway.configure(limits={"store_outage": "30s"})
    store = Store.open(gateway.state)
    trust = await Trust.load(read_config(gateway.config).settings, store)
    leaf = read_certificates(gateway.issue("alice") / "cert.pem")[0]
    alice = trust.identify(leaf.public_bytes(Encoding.DER), time.time())
    trust.check(alice, time.time())
    store.close()
    store.announce([blocks.KIND])
    with pytest.raises(Refused):
        await trust.refresh()
    trust.check(alice, time.time())
    with pytest.raises(Refused) as refused:
        trust.check(alice, time.time() + 31)
    assert refused.value.reason is Reason.STORE_UNAVAILABLE
