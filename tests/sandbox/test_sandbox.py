import os
import socket
import subprocess
import sys

import pytest

from mtlsgw.protocol.refusals import Refused
from mtlsgw.sandbox import paths, rules
from mtlsgw.sandbox.advice import check_backend
from tests.sandbox.site import DENIED, PROBE, put, reading


async def refusal(site):
    with pytest.raises(Refused) as caught:
        async with site.launch():
            pass
    return caught.value.detail


@pytest.mark.parametrize("version", [1, 2, 3, 4, 6, 9])
async def test_files_are_safe_on_every_kernel(site, use_abi, version):
    use_abi(version)
    public = put(site.root / "public" / "file")
    site.configure()
    async with site.probe() as run:
        assert await run(reading(public)) == "ok"
        for own in ("HOME", "TMPDIR"):
            assert await run(f"open(os.environ['{own}'] + '/x', 'w').write('x')") == "ok"
        for code in (
            reading(site.key),
            reading(f"/proc/{os.getpid()}/environ"),
            f"open({str(public)!r}, 'w')",
            f"os.unlink({str(public)!r})",
            f"os.truncate({str(site.key)!r}, 0)",
            f"os.open({str(public)!r}, os.O_RDONLY | os.O_TRUNC)",
            f"os.open({str(site.key)!r}, os.O_ACCMODE | os.O_TRUNC)",
            f"resource.prlimit({os.getpid()}, 4, resource.getrlimit(4))",
        ):
            assert await run(code) == DENIED, code
        assert await run(f"os.link({str(site.key)!r}, 'key')") == "EXDEV"
        assert await run(f"os.kill({os.getpid()}, 0)") == ("EPERM" if version >= 6 else "ok")
    assert site.key.read_text() == public.read_text() == "text"


@pytest.mark.parametrize("version", [2, 6, 9])
async def test_others_unix_sockets_are_out_of_reach(site, use_abi, version):
    use_abi(version)
    site.configure()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(site.root / "s"))
        server.listen()
        connect = f"socket.socket(socket.AF_UNIX).connect({str(site.root / 's')!r})"
        async with site.probe() as run:
            assert await run(connect) == DENIED
            assert await run("socket.socketpair()") == "ok"
        site.configure(sandbox={"write": [str(site.root / "s")], "unix_sockets": True})
        async with site.probe() as run:
            assert await run(connect) == "ok"


async def test_connect_limits_tcp_ports(site, use_abi):
    use_abi(4)
    here = ("127.0.0.1", 0)
    with socket.create_server(here) as allowed, socket.create_server(here) as other:
        site.configure(sandbox={"connect": [allowed.getsockname()[1]]})
        async with site.probe() as run:
            assert await run(f"socket.socket().connect({allowed.getsockname()})") == "ok"
            for code in (
                f"socket.socket().connect({other.getsockname()})",
                f"socket.socket(proto=262).connect({other.getsockname()})",
                f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, {other.getsockname()})",
            ):
                assert await run(code) in (DENIED, "EPROTONOSUPPORT", "ENOTSUP"), code


@pytest.mark.parametrize(("version", "box"), [(0, {}), (3, {"connect": [443]})])
async def test_what_cannot_be_enforced_does_not_start(site, use_abi, version, box):
    use_abi(version)
    site.configure(sandbox=box)
    assert "sandbox: off" in await refusal(site)
    assert check_backend(site.config, "b")[0].fatal
    site.configure(sandbox="off")
    async with site.probe() as run:
        assert await run(reading(site.key)) == "ok"


@pytest.mark.parametrize("version", [2, 9])
def test_check_fails_when_a_container_engine_is_in_reach(site, use_abi, monkeypatch, version):
    use_abi(version)
    engine = put(site.root / "run" / "engine.sock")
    monkeypatch.setattr(rules, "ENGINE_SOCKETS", (str(engine),))
    for box, fatal in [
        ({}, False),
        ({"unix_sockets": True}, version < 9),
        ({"write": [str(engine.parent)]}, True),
    ]:
        site.configure(sandbox=box)
        assert any(problem.fatal for problem in check_backend(site.config, "b")) == fatal


async def test_a_cas_folder_is_hidden_wherever_it_lies(site):
    ca = put(site.root / "pki" / "certs" / "ca.pem")
    hidden = [put(ca.with_name("root.key")), put(site.root / "pki" / "private" / "ca.key")]
    os.link(site.key, site.root / "alias")
    site.configure(ca=ca)
    async with site.probe() as run:
        for path in (*hidden, site.root / "alias"):
            assert await run(reading(path)) == DENIED


async def test_the_users_own_logins_are_hidden_unless_named(site, monkeypatch):
    home = site.root / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    names = (".ssh/id", ".netrc", ".zsh_history", ".cursor/mcp.json", ".config/gh/hosts.yml")
    logins, notes = [put(home / name) for name in names], put(home / "notes" / "a")
    (home / ".bash_history").symlink_to("/dev/null")
    site.configure(env={"KEY": str(logins[0])})
    assert f'read: ["{logins[0]}"]' in check_backend(site.config, "b")[0].text
    async with site.probe() as run:
        assert [await run(reading(path)) for path in logins] == [DENIED] * 5
        assert await run(reading(notes)) == await run("open('/dev/null', 'w')") == "ok"
    site.configure(sandbox={"read": ["~", "~/.ssh", "~/.netrc", "~/.config/gh/hosts.yml"]})
    async with site.probe() as run:
        assert [await run(reading(path)) for path in logins] == ["ok", "ok", DENIED, DENIED, "ok"]


async def test_paths_in_the_command_uncover_nothing_protected(site):
    data, notes = put(site.folder / "data" / "a"), put(site.folder / "notes.txt")
    keys = [put(site.folder / "alice" / "key.pem"), put(data.parent / "bob" / "key.pem")]
    words = ["./data", "notes.txt", ".", "..", "alice", "{{cert:name}}", "./state", str(site.key)]
    site.configure(command=[*PROBE, *words])
    async with site.probe() as run:
        assert await run(reading(data)) == await run(reading(notes)) == "ok"
        assert await run("result = sys.argv[1:3]") == [str(data.parent), str(notes)]
        for path in (*keys, site.key, site.config.path, site.state / "store.db"):
            assert await run(reading(path)) == DENIED


async def test_identities_folders_are_made_and_hidden_from_each_other(site):
    docs = site.root / "docs"
    bobs = put(docs / "bob" / "file")
    others = {"c": {"command": PROBE}, "all": {"command": PROBE, "sandbox": {"read": [str(docs)]}}}
    site.configure(others, sandbox={"write": [f"{docs}/{{{{cert:name}}}}"]})
    async with site.probe() as run:
        assert await run(f"open('{docs}/alice/x', 'w')") == "ok"
        assert await run(reading(bobs)) == await run(f"os.listdir('{docs}')") == DENIED
    for backend, outcome in [("c", DENIED), ("all", "ok")]:
        async with site.probe("alice", backend) as run:
            assert await run(reading(bobs)) == outcome


async def test_a_planted_link_gains_nothing_at_the_next_start(site):
    own, bobs = f"{site.root}/docs/{{{{cert:name}}}}", put(site.root / "docs" / "bob" / "file")
    site.configure(command=[*PROBE, f"{own}/repo", "{{home}}/db"], sandbox={"write": [own]})
    async with site.probe() as run:
        assert await run(f"for link in sys.argv[1:]: os.symlink('{bobs.parent}', link)") == "ok"
    async with site.probe() as run:
        assert await run(reading(bobs)) == DENIED
    site.configure(sandbox={"write": [own], "read": [f"{own}/repo"]})
    assert "leads through a link" in await refusal(site)


async def test_a_program_installed_beside_the_configuration_runs(site):
    venv = site.folder / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    put(next(venv.glob("lib/*/site-packages")) / "package.py", "word = 'found'")
    script = f"#!{venv}/bin/python\nfrom package import word\nprint(word)"
    put(venv / "bin" / "server", script).chmod(0o755)
    site.configure(command=[".venv/bin/server"])
    assert await site.output() == "found"


async def test_bundled_backends_run_from_a_hidden_checkout(site):
    code = "import mtlsgw.protocol.refusals, pki.errors; print('found')"
    site.configure(ca=paths.SOURCE_ROOT / "ca.pem", command=[sys.executable, "-c", code])
    assert await site.output() == "found"


def test_check_proposes_paths_and_names_what_stays_hidden(site):
    data = put(site.root / "data" / "a").parent
    site.configure(command=[*PROBE, str(data), "."])
    hidden, proposed = check_backend(site.config, "b")
    assert "stays hidden" in hidden.text and f'write: ["{data}"]' in proposed.text
    assert not hidden.fatal and not proposed.fatal


async def test_an_identity_that_setup_stores_is_hidden_even_from_a_running_child(site, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(site.root / "config"))
    other = put(site.root / "config" / "other" / "settings")
    site.configure()
    async with site.probe() as run:
        key = put(site.root / "config" / "mtlsgw" / "identities" / "admin@host" / "key.pem")
        assert (await run(reading(key)), await run(reading(other))) == (DENIED, "ok")


async def test_shared_memory_has_to_be_asked_for(site):
    for write, expected in (([], DENIED), (["/dev/shm"], "ok")):
        site.configure(sandbox={"write": write})
        async with site.probe() as run:
            assert await run("import multiprocessing; multiprocessing.Lock()") == expected
