"""Containment through the real gateway."""

import signal

from tests.sandbox.site import HIDDEN, PROBE, alive, put, reading
from tests.support.gateway import eventually, grant, host_pid


def run(client, code):
    return client.call("run", code=code).json


def test_a_minimal_configuration_protects_everything(gateway):
    gateway.ca.issue("carol", grant(["run"]), gateway.site / "carol", 3600)
    gateway.start(backends={"b": {"command": PROBE}})
    alice, bob = gateway.client("alice"), gateway.client("bob")
    code = "open('mine', 'w').close(); result = [os.getpid(), os.getcwd()]"
    pid, home = run(bob, code)
    pid = host_pid(pid)
    run(bob, "open(os.environ['TMPDIR'] + '/temporary', 'w').close()")
    [temporary] = gateway.state.glob("tmp/*/temporary")
    site, state = gateway.site, gateway.state
    for path in (
        *(site / "server" / "key.pem", site / "ca" / "ca-key.pem", site / "carol" / "key.pem"),
        *(gateway.config, state / "store.db", state / "keys" / "master.key"),
        *(state / "audit" / "audit.jsonl", f"{home}/mine", f"/proc/{pid}/cwd/mine"),
        *(f"/proc/{pid}/environ", f"/proc/{pid}/mem", f"/proc/{gateway.process.pid}/environ"),
    ):
        assert run(alice, reading(path)) == HIDDEN, path
    assert run(alice, reading(temporary)) == HIDDEN
    assert run(bob, reading(f"{home}/mine")) == run(alice, reading("/etc/passwd")) == "ok"


def test_a_killed_gateway_leaves_no_group_and_the_next_one_kills_leftover_processes(gateway):
    gateway.start(backends={"b": {"command": PROBE}})
    start = "result = subprocess.Popen(['sleep', '300'], start_new_session={}).pid"
    alice = gateway.client("alice")
    member, stray = (host_pid(run(alice, start.format(leaves))) for leaves in (False, True))
    assert alive(member) and alive(stray)
    gateway.stop(signal.SIGKILL)
    eventually(lambda: not alive(member))
    run(gateway.start().client("alice"), "pass")
    eventually(lambda: not alive(stray))


def test_a_secret_from_set_to_remove(gateway):
    def secrets(*arguments, input=None, status=0):
        done = gateway.run("secrets", *arguments, input=input)
        assert done.returncode == status and "-value" not in done.stdout + done.stderr, done
        return done.stdout

    def backwards():
        answer = alice.call("run", code="result = os.environ['TOKEN'][::-1]")
        return answer.reason or answer.json[::-1]

    gateway.start(backends={"b": {"command": PROBE, "env": {"TOKEN": "{{secret:t}}"}}})
    alice = gateway.client("alice")
    secrets("set", "t", "first-value", status=1)
    assert "secrets grant t b" in secrets("set", "t", input="first-value\n")
    eventually(lambda: "not granted to b" in str(gateway.audit()))
    secrets("grant", "t", "b")
    eventually(lambda: backwards() == "first-value")
    leak = "result = os.environ['TOKEN']; print('token:', result, file=sys.stderr, flush=True)"
    assert run(alice, leak) == "[redacted]"
    eventually(lambda: "token: [redacted]" in gateway.log)
    secrets("set", "t", input="second-value")
    eventually(lambda: backwards() == "second-value")
    assert secrets("list") == "t  store; granted to b\n"
    secrets("ungrant", "t", "b")
    eventually(lambda: backwards() == "backend_unavailable")
    secrets("remove", "t")
    assert "-value" not in gateway.log + str(gateway.audit())


def test_a_child_follows_a_path_that_is_replaced_or_appears(gateway):
    data, later, link = (gateway.folder / name for name in ("data.json", "later", "current"))
    link.symlink_to(put(gateway.folder / "v1" / "file").parent)
    box = {"write": [str(put(data, "old"))], "read": [str(later), str(link)]}
    alice = gateway.start(backends={"b": {"command": PROBE, "sandbox": box}}).client("alice")

    def sees(path, text):
        eventually(lambda: run(alice, f"result = open({str(path)!r}).read()") == text, 15)

    sees(data, "old")
    put(gateway.folder / "new", "new").replace(data)
    sees(data, "new")
    run(alice, f"open({str(data)!r}, 'w').write('written')")
    assert data.read_text() == "written" and f"{data} has been replaced" in gateway.log
    sees(put(later / "file", "here"), "here")
    (gateway.folder / "next").symlink_to(put(gateway.folder / "v2" / "file", "second").parent)
    (gateway.folder / "next").replace(link)
    sees(link / "file", "second")
