"""The PROXY protocol, which only listed balancers may speak, and which they must."""

import struct
from ipaddress import ip_address, ip_network

import pytest

from mtlsgw.protocol.refusals import Reason
from tests.transport.rig import eventually, read_to_end, read_until

LISTED = [ip_network("::1/128"), ip_network("127.0.0.0/8")]
GET = b"GET /blob?size=1 HTTP/1.1\r\nhost: gw\r\n\r\n"
V1 = b"PROXY TCP4 192.0.2.7 192.0.2.1 5000 8443\r\n"


def v2(command, family, payload):
    return b"\r\n\r\n\x00\r\nQUIT\n" + struct.pack(">BBH", command, family, len(payload)) + payload


def addresses(host):
    return ip_address(host).packed * 2 + struct.pack(">HH", 5000, 8443)


GOOD = [
    (V1, "192.0.2.7"),
    (b"PROXY TCP6 2001:DB8::7 2001:db8::1 5000 8443\r\n", "2001:db8::7"),
    (b"PROXY UNKNOWN\r\n", "127.0.0.1"),
    (v2(0x21, 0x11, addresses("192.0.2.7")), "192.0.2.7"),
    (v2(0x21, 0x11, addresses("192.0.2.7") + b"\x04\x00\x02\0\0"), "192.0.2.7"),
    (v2(0x21, 0x21, addresses("2001:db8::7")), "2001:db8::7"),
    (v2(0x21, 0x21, addresses("::ffff:192.0.2.7")), "192.0.2.7"),
    (v2(0x20, 0x00, b""), "127.0.0.1"),
    (v2(0x20, 0x11, addresses("192.0.2.7")), "127.0.0.1"),
]
BAD = [
    GET,
    V1.replace(b"TCP4", b"TCP6"),
    V1.replace(b"192.0.2.7", b"gateway"),
    V1.replace(b"5000", b"99999"),
    V1.replace(b"\r", b""),
    b"PROXY TCP6 fe80::1%text ::1 1 1\r\n",
    b"PROXY " + b"x" * 200,
    v2(0x31, 0x11, addresses("192.0.2.7")),
    v2(0x21, 0x21, addresses("192.0.2.7")),
]


@pytest.mark.parametrize(("header", "address"), GOOD)
async def test_a_listed_balancer_names_the_client(serve, header, address):
    async with serve(proxies=LISTED) as rig:
        tcp = await rig.tcp()
        for byte in header:
            await tcp.send_all(bytes([byte]))
        stream = await rig.tls(over=tcp)
        await stream.send_all(GET)
        await read_until(stream, b"x")
    assert rig.handler.links[0].address == rig.app.started[0]["client"][0] == address


@pytest.mark.parametrize(("header", "address"), GOOD)
async def test_what_follows_the_header_in_its_packet_is_kept(serve, header, address):
    async with serve(tls=False, proxies=LISTED) as rig, await rig.tcp() as stream:
        await stream.send_all(header + GET)
        await read_until(stream, b"x")
    assert rig.handler.links[0].address == address


@pytest.mark.parametrize("header", BAD)
async def test_a_listed_balancer_must_send_a_good_header(serve, header):
    async with serve(proxies=LISTED) as rig, await rig.tcp() as stream:
        await stream.send_all(header)
        assert await read_to_end(stream) == b""
    assert "PROXY" in rig.handler.rejections[0][1].message


async def test_no_one_else_may_name_a_client(serve):
    async with serve(proxies=[ip_network("192.0.2.0/24")]) as rig:
        async with await rig.tcp() as stream:
            await stream.send_all(V1)
            await read_to_end(stream)
        await rig.assert_serving()
    ((address, refusal, _),) = rig.handler.rejections
    assert (address, refusal.reason) == ("127.0.0.1", Reason.HANDSHAKE_FAILED)


async def test_a_refusal_names_the_client_and_a_health_check_is_no_refusal(serve, certificates):
    async with serve(proxies=LISTED) as rig:
        async with await rig.tcp() as check:
            await check.send_all(v2(0x20, 0, b""))
        tcp = await rig.tcp()
        await tcp.send_all(V1)
        await read_to_end(await rig.tls(context=certificates.client(None), over=tcp))
        await eventually(lambda: rig.server.open_connections <= 1)
    assert [address for address, _, _ in rig.handler.rejections] == ["192.0.2.7"]


async def test_curl_as_the_balancer(serve):
    async with serve(proxies=LISTED) as rig:
        assert await rig.curl("/blob?size=3", "--haproxy-protocol") == b"xxx"
