import re
import sys
from pathlib import Path

from pki.grant import Role

HERE = Path(__file__).parent
ADMIN = {"roles": Role.ADMIN}


def handwritten(gateway, *habits, **settings):
    env = {"STATE": str(gateway.records / "habits"), **settings.pop("env", {})}
    command = [sys.executable, "-S", str(HERE / "handwritten.py"), *habits]
    return gateway.backend(command=command, env=env, **settings)


def set_habits(gateway, *habits):
    (gateway.records / "habits").write_text(" ".join(habits))


def started(gateway, name, since=0):
    """The backends of which a child has started for this name, from that place in the log on."""
    return sorted(re.findall(rf"backend (\S+) for {name}: started", gateway.log[since:]))


def log_in(client, token="a-token-of-her-own"):
    body = {"backend": "b", "secrets": {"token": token}}
    assert client.http.post("/api/v1/login", json=body).status_code == 200


def backend_status(gateway):
    admin = gateway.client("admin", **ADMIN)
    return admin.http.get("/api/v1/status").json()["backends"][0]
