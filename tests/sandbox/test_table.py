import os
import subprocess

import pytest

from mtlsgw.sandbox import host
from tests.sandbox import table
from tests.sandbox.limited import _wrapped
from tests.sandbox.site import PROBE

# An ordinary user, with no capability, who owns the files of whoever runs the tests.
ORDINARY = "exec unshare --map-user=1000 --map-group=1000"


@pytest.mark.parametrize("wrapper", [ORDINARY, "exec"], ids=["ordinary", "as the tests run"])
def test_what_a_backend_can_do_by_default(gateway, tmp_path, wrapper):
    if why := host.namespaces().why:
        pytest.skip(why)

    def call(tool, code):
        answer = alice.call(tool, code=code)
        return answer.reason or answer.json

    (files := tmp_path.resolve() / "files").mkdir()
    subprocess.run(["sh", "-ec", table.PREPARE], cwd=files, check=True)
    with _wrapped(gateway, wrapper):
        gateway.start(**table.settings(PROBE, files))
        alice, key = gateway.client("alice"), gateway.site / "server" / "key.pem"
        user = alice.call("b_run", code="result = os.getuid()").json
        assert user == (1000 if wrapper == ORDINARY else os.getuid())
        paths = map(str, (files, gateway.state, gateway.config, key))
        here = table.Host(*paths, gateway.process.pid)
        assert table.faults(call, here) == []
