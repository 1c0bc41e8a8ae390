"""What is refused before any database is reached."""

import sys

import pytest

from mtlsgw.config import load_config
from mtlsgw.secrets.storage import load_keys, open_store
from mtlsgw.settings.documents import ConfigError
from pki.errors import UserError
from tests.fleet.rig import FLEET, give_secrets

SECRET = "hunter2hunter2"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"store": f"postgresql://me:{SECRET}@db/x"}, "would be archived"),
        ({"store": f"postgresql://me:a/{SECRET}@db/x"}, "would be archived"),
        ({"store": f"postgresql://me:a?{SECRET}@db/x"}, "would be archived"),
        ({"store": f"postgresql://db/x?password={SECRET}"}, "would be archived"),
        ({"store": f"postgresql://db/x?sslpassw%6frd={SECRET}"}, "would be archived"),
        ({"store": f"host=db password={SECRET}"}, "write postgresql://"),
        ({"store": "postgresql://{{cert:name}}@db/x"}, "only placeholder"),
        ({"store_key": SECRET}, "does not belong"),
        ({"balancers": ["0.0.0.0/0"]}, "anyone claim"),
        ({"balancers": ["lb.example"]}, "balancer's address"),
        ({"limits": {"store_outage": "1s"}}, "healthy node"),
    ],
)
def test_a_bad_setting_is_named_and_never_quoted(gateway, settings, said):
    gateway.configure(**settings)
    with pytest.raises(ConfigError, match=said) as error:
        load_config(gateway.config)
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:{{secret:pw}}@db:5432/x",
        "postgresql://db:5432/x?user=me@corp&password={{secret:pw}}&sslmode=require",
        "postgresql://me@[::1]:5432/x",
    ],
)
def test_a_url_with_no_password_written_in_it_is_taken(gateway, url):
    gateway.configure(store=url)
    assert load_config(gateway.config).settings.store == url


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql://me:a@{SECRET}@127.0.0.1/x",
        f"postgresql://me:{SECRET}/b@127.0.0.1/x",
        f"postgresql://me:{SECRET}%zz@127.0.0.1/x",
        f"mysql://me:{SECRET}@127.0.0.1/x",
    ],
)
def test_a_broken_url_in_a_secret_is_not_quoted(gateway, url):
    gateway.configure(**FLEET)
    give_secrets(gateway, url)
    with pytest.raises(UserError, match="is not a URL like") as error:
        open_store(load_config(gateway.config))
    assert SECRET not in str(error.value)


def test_a_remote_server_must_prove_who_it_is_unless_the_url_says_otherwise():
    from mtlsgw.store.postgres import read_url

    ends = ["db/x", "127.0.0.1,db/x", "db/x?sslmode=require", "127.0.0.1/x"]
    modes = [read_url(f"postgresql://{end}")["sslmode"] for end in ends]
    assert modes == ["verify-full", "verify-full", "require", "prefer"]


def test_a_missing_secret_a_shared_one_and_a_missing_library_are_explained(gateway, monkeypatch):
    gateway.configure(**FLEET)
    with pytest.raises(UserError, match="mtlsgw store secret store-url"):
        open_store(load_config(gateway.config))
    gateway.configure(**FLEET, backends={"b": gateway.backend(env={"DB": FLEET["store"]})})
    with pytest.raises(UserError, match="b may not have it"):
        open_store(load_config(gateway.config))
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "mtlsgw.store.postgres", raising=False)
    with pytest.raises(UserError, match="needs psycopg; install"):
        open_store(load_config(gateway.config))


def test_the_key_is_the_same_however_it_was_saved(gateway, tmp_path, monkeypatch):
    gateway.configure()
    printed = gateway.run("store", "key").stdout
    own = load_keys(load_config(gateway.config)).fingerprint
    gateway.configure(**FLEET)
    for typed in (printed, "\ufeff" + printed.replace("\n", "\r\n"), printed.split()[1].upper()):
        assert gateway.run("store", "secret", "store-key", input=typed).returncode == 0
        assert load_keys(load_config(gateway.config)).fingerprint == own
    assert (gateway.state / "keys" / "store-key.secret").stat().st_mode & 0o777 == 0o600
    (tmp_path / "store-key").write_text("a passphrase")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    with pytest.raises(UserError, match="is not a key"):
        load_keys(load_config(gateway.config))
