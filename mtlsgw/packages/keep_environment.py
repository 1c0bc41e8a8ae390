"""Moves the environment that `uvx` has made out of its cache, and describes it.

It runs in the installer's sandbox, under that environment's own Python, which may be as old as 3.8.
Its arguments are the installation's folder, the package as it was written, and the program's name.
"""

from __future__ import annotations

import json
import re
import shutil
import sys
import sysconfig
from importlib.metadata import Distribution, distributions
from pathlib import Path


def name_of(package: Distribution) -> str:
    return normal(package.metadata["Name"])


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def pin(package: Distribution) -> str:
    """A requirement that only this version, commit or archive meets."""
    if origin := json.loads(package.read_text("direct_url.json") or "null"):
        url, vcs = origin["url"], origin.get("vcs_info")
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
        within = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{name_of(package)} @ {url}{within}"
    return f"{name_of(package)}=={package.version}"


def find_top(packages: list[Distribution], written: str, program: str) -> Distribution:
    """The package that was named. A URL gives no name, so then the one that has the program."""
    name = normal(re.split(r"[^\w.-]", written)[0])
    return max(
        packages,
        key=lambda each: (
            name_of(each) == name,
            any(entry.name == program for entry in each.entry_points),
            each.read_text("direct_url.json") is not None,
        ),
    )


def roots(package: Distribution) -> set[str]:
    """Its files and folders directly in site-packages."""
    return {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}


def main(folder: Path, written: str, program: str) -> None:
    libraries = Path(sysconfig.get_path("purelib"))
    packages = list(distributions(path=[str(libraries)]))
    top = find_top(packages, written, program)
    # A folder that several packages share must stay whole.
    own = roots(top).difference(*(roots(each) for each in packages if each is not top))
    (folder / "top").mkdir()
    for name in own:
        if (libraries / name).is_file():
            shutil.copy2(libraries / name, folder / "top")
        elif not name.endswith(".dist-info"):
            shutil.copytree(libraries / name, folder / "top" / name)
    pins = "".join(sorted(f"{pin(each)}\n" for each in packages))
    found = {"name": name_of(top), "version": top.version, "pins": pins}
    (folder / "environment.json").write_text(json.dumps(found))
    Path(sys.prefix).rename(folder / "environment")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
