"""The guide, followed on a host with real systemd. The tests share it, and leave it sound."""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.ops.guide import ROOT, TOOLS, commands
from tests.ops.machine import booted
from tests.sandbox import table
from tests.sandbox.limited import forking
from tests.sandbox.site import PROBE
from tests.support.gateway import LEGACY, eventually

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]

CONFIG = "/etc/mtlsgw/gateway.yaml"
REGISTRY_PORT = 4873
DOCS = """\
  docs:
    command:
      [node, /opt/npm/node_modules/.bin/mcp-server-filesystem, "/srv/docs/{{cert:name}}", /]
    env: {TOKEN: "{{secret:docs-token}}"}
    sandbox: {write: ["/srv/docs/{{cert:name}}"]}
"""
KNOCKING = """
import os, socket, ssl
context = ssl.create_default_context(cafile="admin/ca.pem")
context.load_cert_chain("admin/cert.pem", "admin/key.pem")
print("knocking", flush=True)
count = 0
while not os.path.exists("enough"):
    with socket.create_connection(("127.0.0.1", 8443), 120) as plain:
        context.wrap_socket(plain, server_hostname="gateway.example.com").close()
    count += 1
print(count)
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with booted() as machine:
        supply(machine, tmp_path_factory.mktemp("wheel") / "dist")
        try:
            install(machine)
            yield machine
        finally:
            journal = machine.run("journalctl --no-pager -u mtlsgw | sed s/Traceback/TRACEBACK/")
            print(journal[-8000:])
        assert "TRACEBACK" not in journal


def supply(machine, dist):
    """What a real host would fetch from the network, and the operator's own copy of mtlsgw."""
    build = [sys.executable, "-m", "build", "--outdir", dist, ROOT]
    env = os.environ | {"PYTHONWARNINGS": ""}  # The build tools' warnings are not ours.
    subprocess.run(build, check=True, capture_output=True, env=env)
    for folder in (dist, TOOLS / "wheels", TOOLS / "npm", Path(__file__).with_name("registry.py")):
        machine.copy(folder, "/opt")
    machine.write("/etc/pip.conf", "[install]\nno-index=1\nfind-links=/opt/wheels\ncompile=0\n")
    registry = f"Environment=npm_config_registry=http://127.0.0.1:{REGISTRY_PORT}"
    machine.run("mkdir -p /etc/systemd/system/mtlsgw.service.d")
    machine.write("/etc/systemd/system/mtlsgw.service.d/npm.conf", f"[Service]\n{registry}\n")
    machine.environment["npm_config_registry"] = f"http://127.0.0.1:{REGISTRY_PORT}"
    machine.write("/root/passphrase", "correct horse battery staple\n")
    machine.environment |= {
        "SOURCE": f"/opt/dist/{next(dist.glob('*.whl')).name}",
        "PATH": machine.environment["PATH"] + ":/root/laptop/bin",
        "MTLSGW_CA_PASSPHRASE_FILE": "/root/passphrase",
        "MTLSGW_URL": "https://gateway.example.com:8443",
        "MTLSGW_IDENTITY": "admin",
    }
    machine.run(f"""
        chmod -R a+rX /opt
        systemd-run --unit=registry /usr/bin/python3 /opt/registry.py /opt/npm {REGISTRY_PORT}
        python3 -m venv laptop && laptop/bin/pip install --quiet "$SOURCE"
    """)


def install(machine):
    for block in commands("Install"):
        machine.run("umask 077\n" + block)
    machine.run("for name in alice bob carol; do mtlsgw-ca issue $name --tools '*/*'; done")
    machine.write("/etc/credstore/docs-token", "sesame-0123456789\n")
    machine.run(f"chmod 700 /etc/credstore && cat >>{CONFIG}", DOCS)
    machine.run(*commands("Give a backend a folder or a credential"))


def call(host, name, tool, **arguments):
    return host.run(f"mtlsgw call --identity {name} {tool} {shlex.quote(json.dumps(arguments))}")


@contextmanager
def connected(host, name):
    """Yield a function that has a probe run some code. All calls go through one client."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def ask(method, **params):
        request = {"jsonrpc": "2.0", "id": next(ids), "method": method, "params": params}
        print(json.dumps(request), file=client.stdin, flush=True)
        return next(each for each in map(json.loads, client.stdout) if "id" in each)["result"]

    def call_tool(tool, code):
        result = ask("tools/call", name=tool, arguments={"code": code})
        return json.loads(result["content"][0]["text"])

    with host.spawn(f"mtlsgw connect --identity {name}", **pipes) as client:
        ids, info = itertools.count(), {"name": "test", "version": "1"}
        ask("initialize", protocolVersion=LEGACY, capabilities={}, clientInfo=info)
        yield call_tool


def remember(host, name, fact):
    entity = {"name": fact, "entityType": "fact", "observations": []}
    call(host, name, "create_entities", entities=[entity])


def unit(host, key):
    return host.run(f"systemctl show --value --property={key} mtlsgw")


def processes(host):
    """All of the service's user, in its cgroup or not."""
    owners = host.attempt("stat -c '%U %n' /proc/[0-9]*")[1]
    return set(re.findall(r"^mtlsgw /proc/(\d+)", owners, re.MULTILINE))


def await_successor(host, pid):
    def replaced():
        return unit(host, "MainPID") not in ("0", pid) and unit(host, "SubState") == "running"

    eventually(replaced, 120)


def test_the_units_are_valid_and_hardened(host):
    assert host.run("systemd-analyze verify /etc/systemd/system/mtlsgw.{service,socket}") == ""
    report = host.run("systemd-analyze security --offline=true /etc/systemd/system/mtlsgw.service")
    print(report.splitlines()[-1])
    assert float(re.search(r"exposure level for mtlsgw.service: ([\d.]+)", report)[1]) <= 2.5


def test_it_starts_enabled_and_says_how_it_is(host):
    assert host.run("systemctl is-enabled mtlsgw.service mtlsgw.socket") == "enabled\nenabled"
    assert unit(host, "StatusText") == "listening on https://127.0.0.1:8443/mcp"
    assert host.run("curl -sS 127.0.0.1:9464/readyz") == "ready"
    ready = r"Backend memory +ready.*Backend docs +ready"
    eventually(lambda: re.search(ready, host.run(*commands("Status and the log")), re.DOTALL))


def test_a_backend_from_npx_keeps_each_identity_apart(host):
    remember(host, "alice", "heron")
    assert "heron" in call(host, "alice", "read_graph")
    assert "heron" not in call(host, "carol", "read_graph")


def test_a_node_backend_gets_its_folder_and_credential_but_not_the_keys(host):
    call(host, "alice", "write_file", path="/srv/docs/alice/note", content="hello")
    assert host.run("cat /srv/docs/alice/note") == "hello"
    pid = re.findall(r"docs for alice: started \(pid (\d+)", host.run("journalctl -u mtlsgw"))[-1]
    assert "TOKEN=sesame-0123456789\0" in host.run(f"cat /proc/{pid}/environ")
    assert "root:" in call(host, "alice", "read_text_file", path="/etc/passwd")
    credential = "/run/credentials/mtlsgw.service/docs-token"
    for path in ("/var/lib/mtlsgw/keys/master.key", "/etc/mtlsgw/key.pem", credential):
        arguments = json.dumps({"path": path})
        status, output = host.attempt(f"mtlsgw call --identity alice read_text_file '{arguments}'")
        assert status == 1 and "ENOENT" in output


def test_a_reload_keeps_the_children_and_a_bad_file_fails_it(host):
    call(host, "alice", "read_graph")
    before = host.run("pgrep -u mtlsgw -n -f server-memory")
    host.run(f"echo 'name: renamed' >>{CONFIG} && systemctl reload mtlsgw")
    assert "renamed" in host.run("mtlsgw status")

    assert host.attempt(f"echo 'lisen: x' >>{CONFIG}; systemctl reload mtlsgw")[0] == 1
    assert "lisen" in unit(host, "StatusText")
    assert "lisen" in host.run("journalctl -u mtlsgw -p err")
    assert "FAILED" in host.run("mtlsgw status")
    call(host, "alice", "read_graph")

    host.run(f"sed -i /^lisen/d {CONFIG} && systemctl reload mtlsgw")
    assert "failed" not in unit(host, "StatusText")
    assert before in processes(host)


def test_root_can_run_the_host_commands_and_leaves_nothing_of_its_own(host):
    host.run("echo another-token-0123 | mtlsgw secrets set spare")
    assert "credential" in host.run("mtlsgw secrets list")
    assert "is ready to serve" in host.run("mtlsgw check")
    assert "listed" in host.run("mtlsgw explain alice read_graph")
    host.run("umask 077; mtlsgw lock && mtlsgw lock --check && mtlsgw audit verify")
    assert "start" in host.run("mtlsgw audit show --only events")
    assert host.run("find /var/lib/mtlsgw ! -user mtlsgw") == ""
    host.run("systemctl reload mtlsgw")
    call(host, "alice", "read_graph")


def test_a_state_folder_that_root_made_is_handed_over_at_the_start(host):
    host.run("systemctl stop mtlsgw.socket mtlsgw && chown -hR root: /var/lib/mtlsgw")
    host.run("systemctl start mtlsgw")
    call(host, "alice", "read_graph")


def test_anyone_else_is_told_what_they_lack(host):
    nobody = "cd / && setpriv --reuid=nobody --regid=nogroup --clear-groups"
    status, output = host.attempt(f"{nobody} mtlsgw check")
    assert status == 1 and CONFIG in output and "Permission denied" in output


def test_a_gateway_that_cannot_start_says_why_and_comes_back_once_it_can(host):
    assert host.attempt("chmod 600 /etc/mtlsgw/key.pem; systemctl restart mtlsgw")[0] == 1
    assert "key.pem" in host.run("journalctl -u mtlsgw -p err")
    status, output = host.attempt("mtlsgw check")
    assert status == 1 and "key.pem" in output
    host.run("chmod 640 /etc/mtlsgw/key.pem")
    await_successor(host, "0")


def test_a_restart_refuses_no_connection(host):
    knocking = host.spawn(f"python3 -c {shlex.quote(KNOCKING)}", stdout=subprocess.PIPE)
    assert knocking.stdout.readline() == b"knocking\n"
    for _ in range(3):
        host.run("systemctl restart mtlsgw")
    host.run("touch enough")
    handshakes = knocking.communicate(timeout=120)[0]
    assert knocking.returncode == 0 and int(handshakes) > 0


def test_the_watchdog_replaces_a_stalled_gateway_and_spares_a_live_one(host):
    drop_in = "/etc/systemd/system/mtlsgw.service.d/impatient.conf"
    host.write(drop_in, "[Service]\nWatchdogSec=6\n")
    host.run("systemctl daemon-reload && systemctl restart mtlsgw")
    pid, fed = unit(host, "MainPID"), set()
    eventually(lambda: fed.add(unit(host, "WatchdogTimestampMonotonic")) or len(fed) > 4, 60)
    assert unit(host, "MainPID") == pid
    host.run(f"kill -STOP {pid}")
    await_successor(host, pid)
    assert "Watchdog timeout" in host.run("journalctl -u mtlsgw")
    host.run(f"rm {drop_in} && systemctl daemon-reload && systemctl restart mtlsgw")


def test_after_a_kill_no_process_is_left_and_the_chain_goes_on(host):
    call(host, "alice", "read_graph")
    pid, before = unit(host, "MainPID"), processes(host)
    assert len(before) > 2
    host.run(f"kill -9 {pid}")
    await_successor(host, pid)
    assert not before & processes(host)
    call(host, "alice", "read_graph")
    host.run("mtlsgw audit verify")


def test_under_the_unit_the_log_has_its_reserve_and_a_forking_child_is_stopped(host):
    drop_in = "/etc/systemd/system/mtlsgw.service.d/few.conf"
    host.write(drop_in, "[Service]\nLimitNPROC=300\n")
    host.write("/opt/probe/probe.py", Path(PROBE[-1]).read_text())
    host.run(f"""
        chmod -R a+rX /opt/probe && cp -p {CONFIG} before.yaml
        sed -i '/^backends:/a\\  probe: {{command: [python3, /opt/probe/probe.py]}}' {CONFIG}
        systemctl daemon-reload && systemctl restart mtlsgw
    """)
    size, blocks = host.run("stat -c '%s %b' /var/lib/mtlsgw/audit/audit.jsonl").split()
    assert int(blocks) * 512 - int(size) > 7 * 2**20
    pid, code = unit(host, "MainPID"), shlex.quote(json.dumps({"code": forking(cap=400)}))
    assert "processes and threads" in host.attempt(f"mtlsgw call --identity alice run {code}")[1]
    call(host, "carol", "read_graph")
    assert unit(host, "MainPID") == pid
    host.run(f"mv before.yaml {CONFIG} && rm {drop_in}")
    host.run("systemctl daemon-reload && systemctl restart mtlsgw")


def test_under_the_unit_a_backend_can_do_only_what_the_table_allows(host):
    drop_in, files = "/etc/systemd/system/mtlsgw.service.d/table.conf", "/srv/table"
    host.write(drop_in, f"[Service]\nReadWritePaths={files}\n")
    host.write("/opt/probe/probe.py", Path(PROBE[-1]).read_text())
    host.run(f"chmod -R a+rX /opt/probe && cp -p {CONFIG} before.yaml && mkdir {files}")
    host.run(f"cd {files} && {table.PREPARE.strip()}\nchown -R mtlsgw: .")
    settings = table.settings(["python3", "/opt/probe/probe.py"], files)
    host.write(CONFIG, yaml.safe_dump(yaml.safe_load(host.run(f"cat {CONFIG}")) | settings))
    try:
        host.run("systemctl daemon-reload && systemctl restart mtlsgw")
        here = table.Host(
            files, "/var/lib/mtlsgw", CONFIG, "/etc/mtlsgw/key.pem", int(unit(host, "MainPID"))
        )
        with connected(host, "alice") as call_tool:
            assert table.faults(call_tool, here) == []
            assert call_tool("open_run", "os.listdir('/run/mtlsgw-proc/proc')") == "EACCES"
    finally:
        host.run(f"mv before.yaml {CONFIG} && rm {drop_in}")
        host.run("systemctl daemon-reload && systemctl restart mtlsgw")


def test_a_stop_leaves_no_process_and_a_client_starts_it_again(host):
    call(host, "alice", "read_graph")
    host.run("systemctl stop mtlsgw.socket mtlsgw")
    assert (unit(host, "Result"), processes(host)) == ("success", set())
    head = "$(journalctl -u mtlsgw -o cat | grep 'audit head' | tail -n 1)"
    host.run(f'mtlsgw audit verify --head "{head}"')
    host.run("systemctl start mtlsgw.socket")
    assert unit(host, "ActiveState") == "inactive"
    call(host, "alice", "read_graph")


def test_only_the_socket_unit_opens_the_port_to_others(host):
    elsewhere = "exec 3<>/dev/tcp/127.0.0.2/8443"
    host.run(f"echo 'listen: 0.0.0.0:8443' >>{CONFIG} && systemctl restart mtlsgw")
    assert "systemctl edit mtlsgw.socket" in host.run("journalctl -u mtlsgw -p warning")
    assert "refused" in host.attempt(elsewhere)[1]
    host.run(f"sed -i /^listen/d {CONFIG}")
    host.run(*commands("Let other machines in"))
    host.run(elsewhere)
    call(host, "alice", "read_graph")


def test_blocking_and_removing_a_leaver(host):
    call(host, "alice", "read_graph")
    host.run(*commands("Stop someone now"))
    call(host, "alice", "read_graph")
    remember(host, "bob", "otter")
    host.run(*commands("Remove a leaver"))
    assert host.attempt("grep -rlw otter /var/lib/mtlsgw --include=*.jsonl") == (1, "")
    assert "revoked" in host.attempt("mtlsgw unblock bob; mtlsgw tools --identity bob")[1]


def test_backing_up_and_restoring(host):
    remember(host, "carol", "kept")
    home = host.run("echo /var/lib/mtlsgw/homes/memory/carol-*")
    host.run(f"install -o mtlsgw -m 0 /dev/null {home}/closed")
    assert "closed is left out" in host.run(*commands("Back up"))
    remember(host, "carol", "lost")
    assert host.run("stat -c '%U %a' /var/backups/mtlsgw-*") == "root 600"
    restore, confirm = commands("Restore")
    restore = "backup=$(echo /var/backups/mtlsgw-*)\n" + restore
    assert "stop it first" in host.attempt("mtlsgw restore --yes /var/backups/mtlsgw-*")[1]
    host.run(f"chmod 500 {home}\n{restore}", "y\n")
    graph = call(host, "carol", "read_graph")
    assert "kept" in graph and "lost" not in graph
    assert host.run("find /var/lib/mtlsgw* ! -user mtlsgw") == ""

    host.run("systemctl stop mtlsgw.socket mtlsgw && find /var/lib/mtlsgw -mindepth 1 -delete")
    host.run(restore, "y\n")
    assert "restore_unconfirmed" in host.attempt("mtlsgw tools --identity carol")[1]
    host.run(confirm)
    assert "kept" in call(host, "carol", "read_graph")


def test_upgrading_from_a_git_url(host):
    remember(host, "carol", "older")
    host.run("""
        mkdir source && cd source && tar -xf /opt/dist/*.tar.gz --strip-components=1 --no-same-owner
        rm PKG-INFO  # A clone has none, and the build would take its version from there.
        sed -i 's/^__version__ = .*/__version__ = "99.0"/' mtlsgw/__init__.py
        git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm Newer
    """)
    host.run("SOURCE=git+file:///root/source\n" + commands("Upgrade")[0])
    assert "99.0" in host.run("mtlsgw --version")
    assert host.run("realpath /opt/mtlsgw") in host.run(f"ps -fwwp {unit(host, 'MainPID')}")
    assert "older" in call(host, "carol", "read_graph")
