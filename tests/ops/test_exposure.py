"""Credentials in the configuration, and keys that others can read."""

import json
import random
import re
import shlex
import string

import pytest

from mtlsgw.config import load_config
from mtlsgw.daemon.exposure import probable_credentials
from mtlsgw.daemon.loading import read_config
from mtlsgw.secrets.credentials import Verdict, judge, unmistakable
from mtlsgw.settings.documents import ConfigError
from tests.bridge.parts import document
from tests.sandbox.site import PROBE

BODY = "R7d2Kq9ZxT4mWb8LcV3nHy6PsE1uGa5JfD0o"
TOKEN = f"ghp_{BODY}"


@pytest.mark.parametrize(
    "text",
    [
        TOKEN,
        f"--token={TOKEN}",
        f"Authorization: Bearer sk-ant-api03-{BODY}",
        f"https://{TOKEN}@github.com/a/b",
        f"https://me:{TOKEN}@github.com/a/b",
        f'{{"key": "xoxb-1234-5678-{BODY}"}}',
        "AKIA" + "QWERTYUIOPASDFGH",
        f"eyJ{BODY}.eyJ{BODY}.{BODY}",
        "postgres://postgres:postgres@db/app",
        "redis://:p@ss@cache:6379",
        "postgres://app:password@db/app",
        "postgres://user:1234@db/app",
        "postgres://app:2024&Winter@db/app",
        "postgres://app:123,abc@db/app",
        "postgres://app:$ummer_rain@db/app",
        "postgres://{{cert:name}}:hunter2@db/{{cert:name}}",
        f"-----BEGIN PRIVATE KEY-----\n{BODY}\n",
    ],
)
def test_what_is_refused_is_what_the_importer_stores(text):
    assert len(list(unmistakable(text))) == 1
    assert judge("", text) == Verdict.CREDENTIAL


@pytest.mark.parametrize(
    "text",
    [
        "postgres://app:{{secret:db}}@db/app",
        "postgres://app:${PASSWORD}@db/app",
        'exec server "postgres://app:$PASSWORD@db/app"',
        "postgres://app:<password>@db/app",
        "http://registry:4873/@scope/package",
        "http://host:8080?mail=a@b.example",
        "git+ssh://git@host:22/a/b@v1",
        "sk-learn-model-server-mcp",
        "npm_config_registry_mirror",
        "hf_transfer_enabled_2024",
        "ghp_" + "x" * 36,
        f"eyJ{BODY}",
        f"/srv/sk-{BODY}/data",
        "postgres://user:password@host/db",
        "exec server postgres://app:$password@db/app",
        "exec server postgres://app:$1@db/app",
        "docker://alpine:3.19@sha256:0a1b2c3d",
        '{"url":"http://host:8080","mail":"a@b.example"}',
        "smtp://mail:25;from=bot@corp.example",
        "AKIA" + "IOSFODNN7EXAMPLE",
        "ASIAPACIFICREGIONSALESDATA",
        "sk_CustomerOrderLineItems",
        "https://sk-prod-eu1a2b3c4d5e6f7.corp.example/api",
    ],
)
def test_a_setting_is_not_taken_for_a_credential(text):
    assert not list(unmistakable(text))


def test_generated_tokens_are_found():
    chance, letters = random.Random(1), string.ascii_letters + string.digits
    shapes = [("ghp_", letters, 36), ("hf_", string.ascii_letters, 34), ("sk-", "0123abcd", 32)]
    shapes += [("sk-proj-", letters + "-_", 120), ("AIza", letters + "-_", 35)]
    for prefix, alphabet, length in shapes * 100:
        assert list(unmistakable(prefix + "".join(chance.choices(alphabet, k=length))))


def test_the_commands_in_the_error_store_the_token(gateway):
    gateway.start(backends={"b": {"command": PROBE}})
    backend = {"command": PROBE, "env": {"API_TOKEN": TOKEN}}
    assert not gateway.reload(backends={"b": backend})
    gateway.stop()
    for command in ("serve", "check"):
        done = gateway.run(command)
        assert done.returncode == 1 and "backends.b.env.API_TOKEN holds a token" in done.stderr
        assert BODY not in done.stdout + done.stderr
    files = [path for path in gateway.state.rglob("*") if path.is_file()]
    assert BODY not in gateway.log and not any(BODY.encode() in f.read_bytes() for f in files)

    commands = re.findall(r"(?m)^ +mtlsgw (.*)", done.stderr)
    assert [gateway.run(*shlex.split(c), input=TOKEN).returncode for c in commands] == [0, 0]
    assert gateway.run("backup", gateway.folder / "state.tar").returncode == 0
    assert gateway.run("restore", gateway.folder / "state.tar", input="y\n").returncode == 0
    [template] = re.findall(r"\{\{.*\}\}", done.stderr)
    gateway.config.write_text(gateway.config.read_text().replace(TOKEN, template))
    code = "result = os.environ['API_TOKEN'][::-1]"
    assert gateway.start().client("alice").call("run", code=code).json == TOKEN[::-1]


def test_each_place_is_named_and_gets_a_secret_of_its_own(gateway):
    bridge = document("http://api.invalid", headers={"Authorization": f"Bearer {TOKEN}"})
    (gateway.site / "api.yaml").write_text(bridge)
    env = {"DB": "pg://a:hunter2@one pg://a:hunter3@two", "OLD": "{{secret:b-db}}"}
    backends = {
        "b": {"command": ["s", f"--key={TOKEN}"], "env": env},
        "api": {"bridge": "api.yaml"},
    }
    gateway.configure(backends=backends)
    gateway.config.write_text(gateway.config.read_text() + f"# KEY: sk-{BODY}\r\n")
    with pytest.raises(ConfigError) as raised:
        read_config(gateway.config)
    text = str(raised.value)
    assert BODY not in text and "hunter" not in text and "a comment holds a token" in text
    assert re.search(r"api.yaml, line \d+: agent.http_bridge\[0\].headers.Authorization", text)
    assert re.findall(r"secrets grant (\S+ \S+)", text) == [
        *("b-credential b", "b-db-2 b", "b-db-3 b", "api-authorization api")
    ]


@pytest.mark.parametrize("value", [BODY, "Pa$$w0rd"])
def test_a_value_that_is_only_named_like_a_credential_gets_a_warning(gateway, value):
    env = {"API_KEY": value, "TOKEN": "{{secret:t}}", "TOKEN_FILE": "/run/t", "PASS": "${OTHER}"}
    command = ["sh", "-c", "PASSWORD=$pass exec server"]
    gateway.configure(backends={"b": {"command": command, "env": env}})
    [warning] = probable_credentials(load_config(gateway.config))
    assert "env.API_KEY" in warning and value not in warning


def test_check_fails_keys_that_everyone_can_read_and_warns_of_the_cas(gateway):
    gateway.start().stop()
    keys = [gateway.site / "server" / "key.pem", *(gateway.state / "keys").iterdir()]
    for key in keys:
        key.chmod(0o644)
    found = json.loads(gateway.run("check", "--json").stdout)
    assert len(keys) == 3 and all(f"chmod o-r {key}" in str(found["errors"]) for key in keys)
    for key in keys:
        key.chmod(0o640)
    done = gateway.run("check")
    assert done.returncode == 0 and "ca-key.pem is a CA's key" in done.stderr
