import os
import signal
import subprocess
from contextlib import closing

import psutil
import pytest
import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.sandbox import advice, homes, host
from mtlsgw.sandbox.advice import check_backend
from mtlsgw.sandbox.process import kill_marked, signal_marked, watch
from pki.errors import UserError
from tests.sandbox.site import PROBE, Site, alive, put, read_line
from tests.sandbox.table import OWN_SOCKET
from tests.support.gateway import eventually, host_pid

STUBBORN = "trap '' TERM; sleep 600 & a=$!; setsid sleep 600 & echo $$ $a $!; wait"


async def test_descendants_are_killed_one_at_a_time(site, namespaces, monkeypatch):
    """Thousands that end at once would keep the gateway from the CPU."""
    found = set()

    def kill(mark):
        found.update(signal_marked(mark, 0))
        kill_marked(mark)

    monkeypatch.setattr("mtlsgw.sandbox.process.kill_marked", kill)
    site.configure(command=["sh", "-c", "setsid sh -c 'echo; exec sleep 600' & read _"])
    async with site.launch() as process:
        await read_line(process.stdout)
    assert len(found) == 1


@pytest.mark.parametrize("cancelled", [False, True])
async def test_nothing_survives_a_stop(site, namespaces, cancelled):
    site.configure(command=["sh", "-c", STUBBORN])
    await site.plan()
    before, children = os.listdir("/proc/self/fd"), psutil.Process().children()
    with trio.CancelScope() as scope:
        async with site.launch() as process:
            pids = [host_pid(int(pid)) for pid in (await read_line(process.stdout)).split()]
            assert len(pids) == 3 and all(map(alive, pids))
            if cancelled:
                scope.cancel()
                await trio.sleep_forever()
    assert await process.wait() == -signal.SIGKILL
    eventually(lambda: not any(map(alive, pids)))
    assert len(os.listdir("/proc/self/fd")) == len(before)
    assert not os.listdir(site.state / "tmp") and psutil.Process().children() == children


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 3", 3), ("kill -USR1 $$", -signal.SIGUSR1), ("exec sleep 60", -signal.SIGTERM)],
)
async def test_a_backend_gets_signals_and_its_status_is_reported(site, namespaces, script, status):
    site.configure(command=["sh", "-c", f"echo; {script}"])
    async with site.launch() as process:
        await read_line(process.stdout)
    assert await process.wait() == status


async def test_a_pid_namespace_costs_one_small_process_and_keeps_no_zombies(site):
    if why := host.namespaces().why:
        pytest.skip(why)
    site.configure()
    before, pids = (
        set(psutil.Process().children()),
        "[p for p in os.listdir('/proc') if p.isdigit()]",
    )
    async with site.probe() as run, site.probe("bob") as bobs:
        assert await run("result = os.getpid()") != await bobs("result = os.getpid()")
        inits = [p for p in set(psutil.Process().children()) - before if p.name() == "cat"]
        assert len(inits) == 2 and inits[0].memory_full_info().uss < 2**20
        await run("os.kill(1, 9); os.kill(1, 19); os.system('true & true & true &')")
        with trio.fail_after(60):
            while len(await run(f"result = {pids}")) > 2:
                await trio.sleep(0.01)
        assert await run("open('/proc/1/mem', 'rb')") == "EACCES"


@pytest.mark.parametrize("milliseconds", range(0, 60, 10))
async def test_a_start_that_is_cancelled_leaves_no_process(site, milliseconds):
    site.configure()
    plan, before = await site.plan(), psutil.Process().children()

    async def start():
        async with site.launcher.launch(plan):
            await trio.sleep_forever()

    async with trio.open_nursery() as tasks:
        tasks.start_soon(start)
        while psutil.Process().children() == before:
            await trio.sleep(0.001)
        await trio.sleep(milliseconds / 1000)
        tasks.cancel_scope.cancel()
    assert psutil.Process().children() == before


@pytest.mark.parametrize("box", [{"unix_sockets": True}, "off"])
async def test_a_socket_fits_in_tmpdir_however_long_the_states_path(tmp_path, namespaces, box):
    site = Site(tmp_path.resolve() / ("long" * 20))
    site.configure(sandbox=box)
    with closing(site.store):
        async with site.probe() as run:
            assert await run(OWN_SOCKET) == "ok"
            assert len(list(site.state.glob("tmp/*/.org.chromium*"))) == 1
            folder = await run("result = os.environ['TMPDIR']")
    assert not os.path.lexists(folder)


def test_the_watcher_for_other_systems_kills_the_group():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as child:
        read_end, write_end = os.pipe()
        watch(child.pid, read_end)
        os.close(read_end)
        assert child.poll() is None
        os.close(write_end)
        assert child.wait(30) == -signal.SIGKILL


async def test_the_environment_is_minimal(site, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("GATEWAY_ONLY", "x")
    site.configure(env={"WHO": "{{cert:name}}"}, sandbox={"network": "open"})
    async with site.probe("{{home}}") as run:
        env = await run("result = dict(os.environ)")
        assert await run("result = os.getcwd()") == env["HOME"]
    assert env["HTTPS_PROXY"] and env["WHO"] == "{{home}}" and "GATEWAY_ONLY" not in env


@pytest.mark.parametrize("tenant", [None, "..", "a/b", "-rf", "_catalogue"])
async def test_an_unusable_attribute_is_refused(site, tenant):
    site.configure(command=[*PROBE, "/srv/{{cert:tenant}}"])
    with pytest.raises(Refused) as caught:
        await site.plan(**({"tenant": tenant} if tenant else {}))
    assert caught.value.reason is Reason.ATTRIBUTE_UNUSABLE


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ({"command": ["x", "{{secret:a}}"]}, "pass it in env"),
        ({"shared": True, "env": {"A": "{{cert:name}}"}}, "shared child"),
        ({"shared": True, "env": {"A": "{{user-secret:a}}"}}, "shared child"),
        ({"env": {"A": "{{secrets:a}}"}}, "not a template"),
    ],
)
def test_misplaced_templates_are_errors(site, backend, words):
    with pytest.raises(UserError, match=words):
        site.configure(**backend)


async def test_a_program_that_cannot_run_is_explained(site):
    site.configure(command=["no-such-server"])
    assert "no program 'no-such-server'" in check_backend(site.config, "b")[0].text
    site.configure(command=[str(put(site.root / "plain"))])
    with pytest.raises(Refused) as caught:
        await site.output()
    assert "Permission denied" in caught.value.detail and "plain" not in caught.value.message


async def test_a_leavers_homes_go_and_no_others(site):
    site.configure()
    plans = [await site.plan("al"), await site.plan("al", tenant="x"), await site.plan("al-x")]
    for plan in plans:
        put(plan.home / "locked" / "file").with_name("link").symlink_to(site.key.parent)
        (plan.home / "locked").chmod(0o500)
    assert len(homes.remove_homes(site.state, "al")) == 2
    assert [plan.home.exists() for plan in plans] == [False, False, True] and site.key.exists()


def test_the_drop_in_opens_what_the_unit_closes(site):
    box = {"write": ["/srv/my docs/{{cert:name}}", "{{home}}/x"], "read": ["/home/a/b"]}
    site.configure(command=["server"], sandbox=box)
    assert advice.drop_in(site.config, site.config.settings.backends["b"]) == [
        "ProtectHome=tmpfs",
        'ReadWritePaths="/srv/my docs"',
        "BindReadOnlyPaths=/home/a/b",
    ]
