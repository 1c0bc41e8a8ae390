import pytest
import trio

from mtlsgw.config import parse_config
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.secrets.broker import WEBHOOK, Secrets
from mtlsgw.secrets.values import decode_value
from pki.errors import UserError
from tests.sandbox.site import HIDDEN, PROBE, caller, put, reading

TOKEN = "result = os.environ['TOKEN']"


async def test_a_watched_file_is_followed_and_hidden(site):
    site.configure(env={"TOKEN": "{{secret:t}}"})
    file = put(site.root / "tokens" / "t", "\ufefffirst-value\r\n")
    await site.secrets.watch("t", file)
    await site.secrets.grant("t", "b")
    before = await site.plan()
    assert before == await site.plan() and "first-value" not in repr(before)
    async with site.probe() as run:
        assert (await run(TOKEN), await run(reading(file))) == ("first-value", HIDDEN)
    file.write_text("second-value")
    with trio.fail_after(30):
        await site.launcher.secrets_changed(site.config)
    assert before != await site.plan()


async def test_a_systemd_credential_needs_a_grant_too(site, monkeypatch):
    file = put(site.root / "credentials" / "t", "credential-value\n")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(file.parent))
    site.configure(env={"TOKEN": "{{secret:t}}"})
    with pytest.raises(Refused) as caught:
        await site.plan()
    assert "mtlsgw secrets grant t b" in caught.value.detail
    await site.secrets.grant("t", "b")
    async with site.probe() as run:
        assert (await run(TOKEN), await run(reading(file))) == ("credential-value", HIDDEN)


async def test_a_users_secret_reaches_one_identity_at_one_backend(site):
    env = {"TOKEN": "{{user-secret:t}}"}
    site.configure({"c": {"command": PROBE, "env": env}}, env=env)
    await site.secrets.set("t", "operators-value")
    await site.secrets.grant("t", "b")
    await site.secrets.set_for_user(caller("alice"), "t", "alices-value", "b")
    assert await site.secrets.forget_user("al") == 0
    assert (await site.plan()).secrets == {"alices-value"}
    assert not (await site.plan(None)).secrets
    assert not any(b"alices-value" in file.read_bytes() for file in site.state.glob("store.db*"))
    for other in ({"name": "bob"}, {"tenant": "x"}, {"backend": "c"}):
        with pytest.raises(Refused, match="mtlsgw login") as caught:
            await site.plan(**other)
        assert caught.value.reason is Reason.LOGIN_REQUIRED
    assert await site.secrets.forget_user("alice") == 1


@pytest.mark.parametrize("data", [b"", b" \n", "a-value".encode("utf-16"), b"x" * 40_000], ids=len)
def test_unusable_values_are_refused(data):
    with pytest.raises(UserError):
        decode_value(data, "it")


async def test_the_list_names_a_secret_that_the_webhook_waits_for(site):
    site.configure()
    source = site.config.source + b'approvals: {webhook: "{{secret:hook}}"}\n'
    secrets = Secrets(parse_config(site.config.path, source), site.store, site.keys)
    [entry] = await secrets.listing()
    assert (entry.name, entry.used_by, entry.granted) == ("hook", [WEBHOOK], [])
