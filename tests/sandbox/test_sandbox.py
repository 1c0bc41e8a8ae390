import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from mtlsgw.protocol.refusals import Refused
from mtlsgw.sandbox import host, paths, rules
from mtlsgw.sandbox.advice import check_backend, proposed_lines
from tests.sandbox.site import DENIED, HIDDEN, PROBE, put, reading
from tests.sandbox.table import OWN_SOCKET, REFUSALS, UNSHARE


async def refusal(site):
    with pytest.raises(Refused) as caught:
        async with site.launch():
            pass
    return caught.value.detail


@pytest.mark.parametrize("version", [1, 2, 3, 6, 9])
async def test_files_are_safe_on_every_kernel(site, use_abi, namespaces, hidden, version):
    use_abi(version)
    public, private = put(site.root / "public" / "file"), put(site.root / "private" / "file")
    site.configure(sandbox={"read": [str(public.parent)]})
    async with site.probe() as run:
        assert await run(reading(public)) == "ok"
        assert await run(reading(private)) == await run(reading(site.key)) == hidden
        for own in ("HOME", "TMPDIR"):
            assert await run(f"open(os.environ['{own}'] + '/x', 'w').write('x')") == "ok"
        for code in (
            reading(f"/proc/{os.getpid()}/environ"),
            reading(f"/proc/{os.getpid()}/root/{private}"),
            f"open({str(public)!r}, 'w')",
            f"os.unlink({str(public)!r})",
            f"os.truncate({str(site.key)!r}, 0)",
            f"os.truncate({str(public)!r}, 0)",
            f"os.open({str(public)!r}, os.O_RDONLY | os.O_TRUNC)",
            f"os.open({str(site.key)!r}, os.O_ACCMODE | os.O_TRUNC)",
            f"resource.prlimit({os.getpid()}, 4, resource.getrlimit(4))",
            f"os.link({str(site.key)!r}, 'key')",
            f"os.link({str(public)!r}, 'key')",
            UNSHARE,
        ):
            assert await run(code) in REFUSALS, code
        signal = "ESRCH" if namespaces.processes else "EPERM" if version >= 6 else "ok"
        assert await run(f"os.kill({os.getpid()}, 0)") == signal
        assert await run(f"os.utime({str(public)!r})") == ("EROFS" if namespaces.files else "ok")
        moved = await run("os.mkdir('d'); os.rename('x', 'd/x')")
        assert moved == ("ok" if version > 1 or namespaces.processes else "EXDEV")
    assert site.key.read_text() == public.read_text() == "text"


async def test_with_the_first_landlock_a_child_cannot_take_over_its_init(site, use_abi):
    if why := host.namespaces().why:
        pytest.skip(why)
    use_abi(1)
    site.configure()
    async with site.probe() as run:
        assert await run("import ctypes; result = ctypes.CDLL(None).ptrace(16, 1, 0, 0)") == -1
        assert await run("open('/proc/1/mem', 'r+b')") in REFUSALS
        assert await run(reading(f"/proc/1/root/{site.key}")) in REFUSALS


@pytest.mark.parametrize("version", [2, 6, 9])
async def test_others_unix_sockets_are_out_of_reach(site, use_abi, namespaces, version):
    use_abi(version)
    site.configure()
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as abstract:
        for each, path in [(server, str(site.root / "s")), (abstract, f"\0{site.root.name}")]:
            each.bind(path)
            each.listen()
        connect = "socket.socket(socket.AF_UNIX).connect({!r})".format
        async with site.probe() as run:
            assert await run(connect(server.getsockname())) in REFUSALS
            assert await run(connect(abstract.getsockname())) in {*REFUSALS, "ECONNREFUSED"}
            assert await run("socket.socketpair()") == "ok"
            if version == 9 or (version == 6 and namespaces.files):  # As `tsx` needs.
                assert await run(OWN_SOCKET) == "ok"
        site.configure(sandbox={"write": [str(site.root / "s")], "unix_sockets": True})
        async with site.probe() as run:
            assert await run(connect(server.getsockname())) == "ok"


async def test_a_readable_home_does_not_open_the_sockets_in_it(site, use_abi, monkeypatch):
    use_abi(6)
    monkeypatch.setenv("HOME", str(site.root))
    site.configure(command=[*PROBE, str(site.root)])
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(str(site.root / "s"))
        agent.listen()
        async with site.probe() as run:
            assert await run(f"socket.socket(socket.AF_UNIX).connect('{site.root}/s')") == DENIED


async def test_connect_limits_tcp_ports(site, use_abi):
    use_abi(4)
    here = ("127.0.0.1", 0)
    with socket.create_server(here) as allowed, socket.create_server(here) as other:
        site.configure(sandbox={"network": "open", "connect": [allowed.getsockname()[1]]})
        async with site.probe() as run:
            assert await run(f"socket.socket().connect({allowed.getsockname()})") == "ok"
            for code in (
                f"socket.socket().connect({other.getsockname()})",
                f"socket.socket(proto=262).connect({other.getsockname()})",
                f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, {other.getsockname()})",
            ):
                assert await run(code) in (DENIED, "EPROTONOSUPPORT", "ENOTSUP"), code


@pytest.mark.parametrize(("version", "box"), [(0, {}), (3, {"network": "open", "connect": [443]})])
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


async def test_a_cas_folder_is_hidden_wherever_it_lies(site, hidden):
    ca = put(site.root / "pki" / "certs" / "ca.pem")
    keys = [put(ca.with_name("root.key")), put(site.root / "pki" / "private" / "ca.key")]
    os.link(site.key, site.root / "alias")
    site.configure(ca=ca, command=[*PROBE, str(site.root)])
    notes = put(site.root / "notes")
    async with site.probe() as run:
        assert await run(reading(notes)) == "ok"
        for path in (*keys, site.root / "alias"):
            assert await run(reading(path)) == hidden


async def test_the_users_own_logins_are_hidden_unless_named(site, hidden, monkeypatch):
    home = site.root / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    names = (".ssh/id", ".netrc", ".zsh_history", ".cursor/mcp.json", ".config/gh/hosts.yml")
    logins, notes = [put(home / name) for name in names], put(home / "notes" / "a")
    (home / ".bash_history").symlink_to("/dev/null")
    site.configure(command=[*PROBE, str(home)], env={"KEY": str(logins[0])})
    assert proposed_lines(site.config, "b")["read"] == [str(logins[0])]
    async with site.probe() as run:
        assert [await run(reading(path)) for path in logins] == [hidden] * 5
        assert await run(reading(notes)) == await run("open('/dev/null', 'w')") == "ok"
    site.configure(sandbox={"read": ["~", "~/.ssh", "~/.netrc", "~/.config/gh/hosts.yml"]})
    async with site.probe() as run:
        assert [await run(reading(path)) for path in logins] == ["ok", "ok", hidden, hidden, "ok"]


async def test_paths_in_the_command_uncover_nothing_protected(site, hidden):
    data, notes = put(site.folder / "data" / "a"), put(site.folder / "notes.txt")
    keys = [put(site.folder / "alice" / "key.pem"), put(data.parent / "bob" / "key.pem")]
    words = ["./data", "notes.txt", ".", "..", "alice", "{{cert:name}}", "./state", str(site.key)]
    site.configure(command=[*PROBE, *words])
    async with site.probe() as run:
        assert await run(reading(data)) == await run(reading(notes)) == "ok"
        assert await run("result = sys.argv[1:3]") == [str(data.parent), str(notes)]
        for path in (*keys, site.key, site.config.path, site.state / "store.db"):
            assert await run(reading(path)) == hidden


async def test_identities_folders_are_made_and_hidden_from_each_other(site, hidden):
    docs = site.root / "docs"
    bobs = put(docs / "bob" / "file")
    others = {
        "c": {"command": [*PROBE, str(site.root)]},
        "all": {"command": PROBE, "sandbox": {"read": [str(docs)]}},
    }
    site.configure(others, sandbox={"write": [f"{docs}/{{{{cert:name}}}}"]})
    async with site.probe() as run:
        assert await run(f"open('{docs}/alice/x', 'w')") == "ok"
        assert await run(reading(bobs)) == hidden
        assert await run(f"result = os.listdir('{docs}')") in (["alice"], DENIED)
    for backend, outcome in [("c", hidden), ("all", "ok")]:
        async with site.probe("alice", backend) as run:
            assert await run(reading(bobs)) == outcome


async def test_a_planted_link_gains_nothing_at_the_next_start(site, hidden):
    own, bobs = f"{site.root}/docs/{{{{cert:name}}}}", put(site.root / "docs" / "bob" / "file")
    site.configure(command=[*PROBE, f"{own}/repo", "{{home}}/db"], sandbox={"write": [own]})
    async with site.probe() as run:
        assert await run(f"for link in sys.argv[1:]: os.symlink('{bobs.parent}', link)") == "ok"
    async with site.probe() as run:
        assert await run(reading(bobs)) == hidden
    site.configure(sandbox={"write": [own], "read": [f"{own}/repo"]})
    assert "leads through a link" in await refusal(site)


async def test_a_program_installed_beside_the_configuration_runs(site, namespaces):
    venv = site.folder / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    put(next(venv.glob("lib/*/site-packages")) / "package.py", "word = 'found'")
    script = f"#!{venv}/bin/python\nfrom package import word\nprint(word)"
    put(venv / "bin" / "server", script).chmod(0o755)
    site.configure(command=[".venv/bin/server"])
    assert await site.output() == "found"


async def test_bundled_backends_run_from_a_hidden_checkout(site, namespaces):
    code = "import mtlsgw.protocol.refusals, pki.errors; print('found')"
    site.configure(ca=paths.SOURCE_ROOT / "ca.pem", command=[sys.executable, "-c", code])
    assert await site.output() == "found"


def test_check_proposes_paths_and_names_what_stays_hidden(site):
    data = put(site.root / "data" / "a").parent
    site.configure(command=[*PROBE, str(data), "."])
    [hidden] = check_backend(site.config, "b")
    assert "stays hidden" in hidden.text and not hidden.fatal
    assert proposed_lines(site.config, "b") == {"write": [str(data)]}


async def test_an_identity_that_setup_stores_is_hidden_even_from_a_running_child(
    site, hidden, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(site.root / "config"))
    other = put(site.root / "config" / "other" / "settings")
    site.configure(sandbox={"read": [str(site.root)]})
    async with site.probe() as run:
        key = put(site.root / "config" / "mtlsgw" / "identities" / "admin@host" / "key.pem")
        assert (await run(reading(key)), await run(reading(other))) == (hidden, "ok")


async def test_shared_memory_is_private_or_has_to_be_asked_for(site, namespaces):
    lock = "import multiprocessing; multiprocessing.Lock()"
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as hosts:
        site.configure()
        async with site.probe() as run:
            assert await run(lock) == ("ok" if namespaces.files else DENIED)
            assert await run(reading(hosts.name)) in REFUSALS
        site.configure(sandbox={"write": ["/dev/shm"]})
        async with site.probe() as run:
            assert await run(lock) == await run(reading(hosts.name)) == "ok"


@pytest.mark.parametrize("style", ["path", "hook"])
async def test_an_editable_install_in_a_copied_environment_runs(site, namespaces, style):
    venv, source = (
        site.root / "venv",
        put(site.root / "src" / "package.py", "word = 'found'").parent,
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "--copies", venv], check=True)
    packages = next(venv.glob("lib/*/site-packages"))
    put(packages / "__editable___p_finder.py", f"import sys; sys.path.append({str(source)!r})")
    put(packages / "p.pth", f"{source}\r\n" if style == "path" else "import __editable___p_finder")
    if style == "path":
        (packages / "__editable___p_finder.py").unlink()
    site.configure(
        command=[str(venv / "bin" / "python"), "-c", "import package as p; print(p.word)"]
    )
    assert await site.output() == "found"


@pytest.mark.parametrize(("prefix", "shown"), [("conda/envs/a", True), (".local", False)])
async def test_an_installation_brings_its_own_data_but_not_the_users(
    site, hidden, monkeypatch, prefix, shown
):
    monkeypatch.setenv("HOME", str(site.root))
    data, library = (put(site.root / prefix / name / "file") for name in ("share", "lib"))
    put(program := site.root / prefix / "bin" / "server", '#!/bin/sh\nexec "$@"').chmod(0o755)
    site.configure(command=[str(program), *PROBE])
    async with site.probe() as run:
        assert await run(reading(library)) == "ok"
        assert await run(reading(data)) == ("ok" if shown else hidden)


async def test_a_script_brings_neither_the_home_nor_anothers_folder(site, hidden, monkeypatch):
    monkeypatch.setenv("HOME", str(home := site.root / "home"))
    others = {"c": {"command": PROBE, "sandbox": {"write": [str(home / "app" / "data")]}}}
    scripts = [put(home / "a.py"), put(home / "app" / "b.py")]
    private = [put(home / "project" / ".env"), put(home / "app" / "data" / "file")]
    readable = [*scripts, put(home / "app" / "module.py")]
    site.configure(others, command=[*PROBE, *map(str, scripts)])
    async with site.probe() as run:
        assert [await run(reading(path)) for path in readable] == ["ok"] * 3
        assert [await run(reading(path)) for path in private] == [hidden] * 2


async def test_paths_work_as_they_are_written(site, namespaces):
    file = put(site.root / "real data" / "file")
    (site.root / "link").symlink_to(file.parent)
    (inner := file.parent / "inner").mkdir()
    box = {"write": [str(inner)]}
    site.configure(command=[*PROBE, "../link/file", "../link", "/dev/stderr"], sandbox=box)
    async with site.probe() as run:
        assert await run("result = open(sys.argv[1]).read()") == "text"
        assert await run("open(sys.argv[2] + '/inner/new', 'w')") == "ok"
        assert await run("open(sys.argv[2] + '/new', 'w')") in REFUSALS


async def test_the_whole_disk_can_be_named_and_the_keys_stay_hidden(site, hidden):
    notes = put(site.root / "notes")
    site.configure(command=[*PROBE, "/"])
    async with site.probe() as run:
        assert await run(reading(notes)) == "ok"
        for path in (site.key, site.config.path, site.state / "keys" / "master.key"):
            assert await run(reading(path)) == hidden


async def test_a_variable_opens_a_library_only_if_the_operator_wrote_it(site):
    files = [put(site.root / name / "file") for name in ("library", "private")]
    site.configure(env={"NODE_PATH": str(files[0].parent), "CLASSPATH": "{{cert:name}}"})
    async with site.probe(str(files[1].parent)) as run:
        assert await run("result = os.environ['CLASSPATH']") == str(files[1].parent)
        assert [await run(reading(file)) for file in files] == ["ok", HIDDEN]


async def test_a_file_that_is_replaced_during_a_start_does_not_look_empty(site, monkeypatch):
    def replacing(self, spec):
        put(site.root / "new").replace(file)
        return apply(self, spec)

    file, apply = put(site.root / "file"), rules.Rules.apply
    monkeypatch.setattr(rules.Rules, "apply", replacing)
    site.configure(sandbox={"read": [str(file)]})
    async with site.probe() as run:
        assert await run(reading(file)) == HIDDEN


def test_anothers_home_is_no_installation():
    homes = ("/home/ada", "/home/ada/.local", "/root/Downloads")
    assert all(paths.is_general(Path(folder)) for folder in homes)
    assert not paths.is_general(Path("/home/ada/server"))


async def test_a_users_own_python_packages_come_without_the_rest_of_the_prefix(site):
    files = [put(site.root / ".local" / name / "file") for name in ("lib", "share")]
    site.configure(env={"PYTHONUSERBASE": str(site.root / ".local")})
    async with site.probe() as run:
        assert [await run(reading(file)) for file in files] == ["ok", HIDDEN]


async def test_only_a_change_that_a_child_cannot_see_outdates_it(site, namespaces, monkeypatch):
    monkeypatch.setenv("HOME", str(home := site.root / "home"))
    notes, inner = put(home / "notes"), put(home / "data" / "file")
    put(home / ".ssh" / "id")  # So each entry of the home is allowed by itself.
    command = [*PROBE, str(inner), str(inner.with_name("new.db")), str(site.key)]
    site.configure(command=command, sandbox={"write": [str(home)]})
    async with site.launch() as process:
        for path in (inner, inner.with_name("new.db"), site.key):
            put(site.root / "new").replace(path)
        await site.launcher.find_replaced_paths()
        assert process.replaced_path is None
        put(site.root / "new").replace(notes)
        await site.launcher.find_replaced_paths()
        assert process.replaced_path == str(notes)


async def test_a_link_that_moves_within_an_allowed_folder_outdates_a_child(site, namespaces):
    old, new = (put(site.root / "releases" / name / "file") for name in "12")
    (link := site.root / "current").symlink_to(old.parent)
    site.configure(command=[*PROBE, str(link / "file")], sandbox={"read": ["../releases"]})
    async with site.launch() as process:
        put(site.root / "new").replace(old)  # The child sees this.
        await site.launcher.find_replaced_paths()
        assert process.replaced_path is None
        link.unlink()
        link.symlink_to(new.parent)
        await site.launcher.find_replaced_paths()
        assert process.replaced_path == str(link)
