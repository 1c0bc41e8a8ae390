"""Keeps a home's own copy of the top package at the pinned version, and keeps the data in it.

Some servers write their data beside their code, so each identity runs its own copy of that one
package. Its dependencies are shared. A new version replaces all code, and each other file that the
server has not changed. What the server has added or changed stays.

confine.py runs this inside the child's sandbox, so a link that a child has planted leads nowhere
new. It can import only the standard library. It is safe to interrupt, and to run twice at once.
"""

import fcntl
import marshal
import os
import signal
import stat
import zlib
from collections.abc import Iterator

FORMAT = 1
SECONDS = 120  # An earlier child could make it wait for ever.
CODE = (".js", ".mjs", ".cjs", ".node", ".map", ".ts", ".py", ".pyc", ".pyi", ".pth", ".so")
DOWNLOADS = (".npm/_cacache", ".cache/uv", ".local/share/uv/python")

Checksums = dict[str, list[int]]  # By file, the checksum of each version that was put there.


def run(
    release: str, source: str, target: str, links: dict[str, str], legacy: list[str] | None
) -> None:
    """Bring `target` up to date with `source`, and make the `links`.

    `legacy` is the home, the package's name and the name of its folder in npx's cache, if data is
    to be fetched from where `npx` or `uvx` ran it.
    """
    signal.alarm(SECONDS)
    os.makedirs(target, exist_ok=True)
    lock = os.open(target, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    manifest = f"{target}.manifest"
    present, shipped = read_manifest(manifest)
    if present != [release, source]:
        new = {name: [checksum(f"{source}/{name}")] for name in files(source)}
        either = {name: shipped.get(name, []) + new.get(name, []) for name in {*shipped, *new}}
        write(manifest, marshal.dumps((FORMAT, present and ["changing"], either)))
        update(source, target, either, new)
        if legacy and not present:
            adopt(target, new, *legacy)
        for link, points_to in links.items():
            make_link(link, points_to)
        write(manifest, marshal.dumps((FORMAT, [release, source], new)))
    os.close(lock)
    signal.alarm(0)


def update(source: str, target: str, shipped: Checksums, new: Checksums) -> None:
    for name in sorted(shipped, key=lambda name: name in new):  # Removals first.
        path = f"{target}/{name}"
        if os.path.isfile(path) and not is_code(name) and checksum(path) not in shipped[name]:
            continue
        if name in new:
            found = os.stat(f"{source}/{name}")
            with open(f"{source}/{name}", "rb") as file:
                write(path, file.read(), found.st_mode & 0o755 | 0o600)
            os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))  # Bytecode is tied to it.
        elif os.path.isfile(path):
            os.unlink(path)
            remove_empty(os.path.dirname(path), target)


def read_manifest(path: str) -> tuple[list[str], Checksums]:
    try:
        with open(path, "rb") as file:
            version, present, shipped = marshal.loads(file.read())
    except (FileNotFoundError, EOFError, ValueError, TypeError):
        return [], {}
    if version != FORMAT:
        raise OSError(0, f"{path} was written by a newer mtlsgw")
    return present, shipped


# Homes in which `npx` or `uvx` has run.


def adopt(target: str, new: Checksums, home: str, package: str, cache_name: str) -> None:
    """Move the package's data out of the launcher's cache, and clear what can be fetched again."""
    npx = [f"{cache}/node_modules" for cache in children(f"{home}/.npm/_npx")]
    uvx = [
        f"{python}/site-packages"
        for cache in children(f"{home}/.cache/uv")
        if os.path.basename(cache).startswith("archive-")
        for environment in children(cache)
        if os.path.exists(f"{environment}/pyvenv.cfg")
        for python in children(f"{environment}/lib")
    ]
    data = {folder: find_data(folder, f"{package}/", new) for folder in npx}
    data |= {folder: find_data(folder, "", new) for folder in uvx}

    def rank(folder: str) -> tuple[bool, float]:  # The one that the command ran, else the latest.
        latest = max(map(os.path.getmtime, data[folder].values()), default=0)
        return f"/_npx/{cache_name}/" in folder, latest

    for name, path in data.pop(max(data, key=rank)).items() if data else ():
        os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
        os.rename(path, f"{target}/{name}")
    kept = {path for found in data.values() for path in found.values()}
    for folder in (*npx, *uvx):
        kept.update(f"{folder}/{name}" for name in written_later(folder))
    for cache in (".npm/_npx", *DOWNLOADS):
        clear(f"{home}/{cache}", kept)


def find_data(folder: str, prefix: str, new: Checksums) -> dict[str, str]:
    """The paths of the files that the server wrote beside its code, by their names in the copy."""
    later = written_later(folder)
    if prefix:  # What the new version lacks and is no code may be data, whatever its time says.
        own = files(f"{folder}/{prefix}")
        names = [n for n in own if prefix + n in later or not (n in new or is_code(n))]
    else:  # The folder holds every Python package.
        others = {name.split("/")[0] for name in files(folder) if name not in later}
        others -= {name.split("/")[0] for name in new}
        names = [name for name in later if name.split("/")[0] not in others]
    return {n: f"{folder}/{prefix}{n}" for n in names if not (n in new and is_code(n))}


def written_later(folder: str) -> set[str]:
    """The files among the packages that the installer did not write."""
    if os.path.basename(folder) != "site-packages":
        last = f"{folder}/.package-lock.json"
        since = os.path.getmtime(last) if os.path.exists(last) else 0
        return {name for name in files(folder, "") if os.path.getmtime(f"{folder}/{name}") > since}
    found = {name for name in files(folder) if not name.startswith("_virtualenv.")}
    for record in [name for name in found if name.endswith(".dist-info/RECORD")]:
        with open(f"{folder}/{record}", errors="replace") as file:
            found -= {line.rsplit(",", 2)[0].strip('"') for line in file}
    # A server that takes the folder above for its project's root writes there.
    above = {f"../{name}" for name in files(os.path.dirname(folder), "site-packages")}
    return {name for name in found if not name.endswith(".pyc")} | above


def clear(top: str, kept: set[str]) -> None:
    kept = set(map(os.path.normpath, kept))
    for folder, folders, names in os.walk(top, topdown=False) if not os.path.islink(top) else ():
        links = (name for name in folders if os.path.islink(f"{folder}/{name}"))
        for path in {f"{folder}/{name}" for name in (*names, *links)} - kept:
            os.unlink(path)
        if not os.listdir(folder):
            os.rmdir(folder)


# Files.


def is_code(name: str) -> bool:
    return name.endswith(CODE) or os.path.basename(name) == "package.json"


def files(top: str, skip: str = "node_modules") -> Iterator[str]:
    """The names of the regular files under `top`, but for those in its folder `skip`."""
    for folder, folders, names in os.walk(top):
        inner = os.path.relpath(folder, top)
        if inner == "." and skip in folders:
            folders.remove(skip)
        for name in names:
            if stat.S_ISREG(os.lstat(f"{folder}/{name}").st_mode):
                yield os.path.normpath(f"{inner}/{name}")


def children(folder: str) -> list[str]:
    paths = [f"{folder}/{name}" for name in os.listdir(folder)] if os.path.isdir(folder) else []
    return [path for path in paths if stat.S_ISDIR(os.lstat(path).st_mode)]


def checksum(path: str) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return total


def write(path: str, content: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step, since the child of the last version may still read it."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(draft := f"{path}.mtlsgw-new", "wb") as file:
        file.write(content)
    os.chmod(draft, mode)
    os.rename(draft, path)


def make_link(link: str, points_to: str) -> None:
    """A real folder in the link's place is the child's own, and stays."""
    if os.path.islink(link) or not os.path.exists(link):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        if os.path.lexists(draft := f"{link}.mtlsgw-new"):
            os.unlink(draft)
        os.symlink(points_to, draft)
        os.rename(draft, link)


def remove_empty(folder: str, top: str) -> None:
    while folder != top and not os.listdir(folder):
        os.rmdir(folder)
        folder = os.path.dirname(folder)
