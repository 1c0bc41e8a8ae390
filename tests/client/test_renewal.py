import time

import pytest

from mtlsgw.client import renewal
from mtlsgw.client.api import send_request
from mtlsgw.client.pool import open_pool
from mtlsgw.client.target import Target
from pki.ca.keys import key_as_pem
from pki.grant import Role
from pki.identity_folder import load_private_key
from pki.pem import read_certificates
from tests.client.stdio_client import enrol, modern, mtlsgw, text_of
from tests.support.gateway import eventually, grant

DAY = 86400


def leaf(identity):
    return read_certificates(identity / "cert.pem")[0]


def publish_renewal(gateway, name):
    gateway.ca.renew(name, 90 * DAY)
    admin = enrol(gateway, "admin", roles=Role.ADMIN)
    done = mtlsgw("publish", gateway.site / "ca", "--identity", admin)
    assert done.returncode == 0, done.stderr


def test_an_idle_connect_is_carried_past_its_expiry(running, connect, tmp_path):
    identity = enrol(running, "idle", lifetime=15)
    key, old = identity / "key.pem", leaf(identity)
    key.write_bytes(key_as_pem(load_private_key(key), "secret"))
    (tmp_path / "passphrase").write_text("secret\n")
    relay = connect("--identity", identity, "--passphrase-file", tmp_path / "passphrase")
    relay.send(modern("watch", "subscriptions/listen", notifications={"toolsListChanged": True}))
    eventually(lambda: "mtlsgw-ca renew idle" in relay.log)

    publish_renewal(running, "idle")
    eventually(lambda: time.time() > old.not_valid_after_utc.timestamp() + 1)
    assert leaf(identity) != old
    assert text_of(relay.ask(modern(1, "tools/call", name="echo", arguments={"text": "a"}))) == "a"
    assert not any("id" in message for message in relay.finish())


def test_whoami_installs_a_renewal_and_spares_a_key_in_the_same_file(running):
    identity = enrol(running, "joined", DAY)
    both, key = identity / "cert.pem", (identity / "key.pem").read_bytes()
    both.write_bytes(key + both.read_bytes())
    both.chmod(0o600)
    publish_renewal(running, "joined")
    done = mtlsgw("whoami", "--identity", identity, "--key", both)
    assert "in 90 days" in done.stdout
    assert "Warning" not in done.stderr
    assert key in both.read_bytes()
    assert both.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("offer", ["another key", "garbage", "the same"])
async def test_what_does_not_fit_is_not_installed(fake_gateway, fake_gateway_ca, tmp_path, offer):
    before = (fake_gateway.identity / "cert.pem").read_text()
    fake_gateway_ca.issue("pat", grant(["echo"]), tmp_path / "other", 200 * DAY)
    other = (tmp_path / "other/cert.pem").read_text()
    fake_gateway.renewal = {"another key": other, "garbage": "é", "the same": before}[offer]
    async with open_pool(Target.of(fake_gateway.identity)) as pool:
        assert not await renewal.install_renewal(pool)
    assert (fake_gateway.identity / "cert.pem").read_text() == before


async def test_a_renewal_that_cannot_be_saved_is_still_used(running, monkeypatch):
    def read_only(*arguments):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(renewal, "replace_file", read_only)
    identity = enrol(running, "mounted", DAY)
    publish_renewal(running, "mounted")
    async with open_pool(Target.of(identity)) as pool:
        before = await send_request(pool, "GET", "whoami")
        assert await renewal.install_renewal(pool)
        assert (await send_request(pool, "GET", "whoami"))["not_after"] > before["not_after"]


@pytest.mark.parametrize("left", [5, 60, 8 * 3600, 90 * DAY])
def test_there_are_many_chances_before_the_end(left):
    assert renewal.check_interval(left) <= min(left / 10, 3600)


def test_even_the_briefest_connect_warns_and_renews(running):
    identity = enrol(running, "brief", 3 * DAY)
    assert "expires in 3 days" in mtlsgw("connect", "--identity", identity).stderr
    old = leaf(identity)
    publish_renewal(running, "brief")
    eventually(lambda: mtlsgw("connect", "--identity", identity) and leaf(identity) != old)
