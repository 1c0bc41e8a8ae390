"""A home's copy of a package has the pinned version's code, and keeps what the server wrote."""

import os
import random
import signal

import pytest

from mtlsgw.packages import home_copy


@pytest.fixture(autouse=True)
def no_alarm(monkeypatch):
    monkeypatch.setattr(signal, "alarm", lambda seconds: None)  # The tests' timeout uses it.


def tree(folder, files, mtime=None):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if mtime:
            os.utime(path, (mtime, mtime))
    return folder


def read(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("seed", range(20))
def test_any_series_of_versions_and_interruptions(tmp_path, monkeypatch, seed):
    chance, copy, written, write = random.Random(seed), tmp_path / "copy", {}, home_copy.write
    names = ["a.js", "lib/b.js", "lib/c.py", "seed.json", "lib/table.csv", "x/y/z.txt"]

    def flaky(*arguments):
        if chance.random() < 0.15:
            raise InterruptedError
        write(*arguments)

    monkeypatch.setattr(home_copy, "write", flaky)
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # A real interruption drops the lock.
    for number in range(6):
        shipped = {name: f"{name} {chance.randrange(3)}" for name in chance.sample(names, 4)}
        source = tree(tmp_path / str(number), shipped)
        try:
            home_copy.run(str(number), str(source), str(copy), {}, None)
        except InterruptedError:
            continue
        assert read(copy) == shipped | written
        written[chance.choice(["data.db", "seed.json", "lib/table.csv"])] = f"data {number}"
        tree(copy, written | {name: "changed" for name in shipped if name.endswith(".js")})


def test_the_cache_that_the_command_ran_gives_its_data_and_no_data_is_deleted(tmp_path):
    home, source = tmp_path / "home", tree(tmp_path / "new", {"i.js": "new", "seed.json": "new"})
    installed = {"p/i.js": "old", "p/gone.js": "old", "p/seed.json": "old", "dep/README": "old"}
    for cache, time in (("ran", 200), ("other", 300)):
        modules = tree(home / ".npm/_npx" / cache / "node_modules", installed, 100)
        tree(modules, {".package-lock.json": ""}, 101)
        tree(modules, {"p/memory.jsonl": cache, "dep/log": "written"}, time)
    tree(home, {".npm/_cacache/x": "download", "own": "own"})
    home_copy.run("1", str(source), str(copy := tmp_path / "copy"), {}, [str(home), "p", "ran"])
    assert read(copy) == {"i.js": "new", "seed.json": "new", "memory.jsonl": "ran"}
    assert sorted(read(home).values()) == ["other", "own", "written", "written"]


def test_what_a_python_server_wrote_in_or_above_its_package_is_moved(tmp_path):
    home, source = tmp_path / "home", tree(tmp_path / "new", {"p/main.py": "new"})
    environment = tree(home / ".cache/uv/archive-v0/x", {"pyvenv.cfg": "", "bin/p": ""})
    installed = {"p/main.py": "old", "p/gone.py": "old", "dep/table.csv": "old"}
    record = "".join(f"{name},,\n" for name in [*installed, "p-1.dist-info/RECORD"])
    written = {"p/a.db": "a", "logs/b": "b", "../data/c": "c", "dep/d": "d", "p/main.pyc": "old"}
    files = installed | written | {"p-1.dist-info/RECORD": record}
    tree(environment / "lib/python3.11/site-packages", files)
    home_copy.run("1", str(source), str(tmp_path / "top" / "p"), {}, [str(home), "p", ""])
    moved = {"p/p/main.py": "new", "p/p/a.db": "a", "p/logs/b": "b", "data/c": "c"}
    (tmp_path / "top" / "p.manifest").unlink()
    assert read(tmp_path / "top") == moved and list(read(home).values()) == ["d"]
