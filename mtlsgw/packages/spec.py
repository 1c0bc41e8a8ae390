"""Recognising a command that asks `npx` or `uvx` to fetch a package and run it.

A command that might mean anything else is not recognised, and so runs as it is written.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from mtlsgw.settings.backend import Backend
from mtlsgw.settings.templates import references

Installer = Literal["npm", "uv"]


class Options(NamedTuple):
    """The options of one launcher that are understood."""

    ignored: str  # They take no value, and do not change what is installed.
    flags: str
    valued: str
    package: str  # Their value names the package.


OPTIONS: dict[Installer, Options] = {
    "npm": Options(
        ignored="-y --yes -q --quiet -s --silent --prefer-online --prefer-offline --no-fund"
        " --no-audit --no-update-notifier",
        flags="--ignore-scripts --legacy-peer-deps",
        valued="--registry --loglevel --before",
        package="-p --package",
    ),
    "uv": Options(
        ignored="-q --quiet -n --no-cache --refresh -U --upgrade --reinstall --isolated"
        " --no-progress --compile-bytecode",
        flags="--native-tls --system-certs --no-index --no-build --no-config --managed-python"
        " --no-managed-python --no-python-downloads",
        valued="-w --with -p --python --index --default-index -i --index-url --extra-index-url"
        " -f --find-links --index-strategy --prerelease --resolution --exclude-newer"
        " --allow-insecure-host --refresh-package --keyring-provider",
        package="--from",
    ),
}
SPELLINGS: dict[tuple[str, ...], Installer] = {
    ("npx",): "npm",
    ("npm", "exec"): "npm",
    ("npm", "x"): "npm",
    ("uvx",): "uv",
    ("uv", "tool", "run"): "uv",
}
# Options that change where or how a package is fetched, and not what is installed.
TRANSPORT = re.compile(
    r"--(loglevel|(@.*:)?registry|(default-|extra-)?index(-url)?|native-tls|system-certs"
    r"|allow-insecure-host|keyring-provider|refresh-package)(=|$)"
)
# Programs that fetch a package at each start, wherever they stand in a command.
FETCHERS = re.compile(
    r"(?<![\w.-])(npx|uvx|bunx|pnpx|(pnpm|yarn) dlx|npm (exec|x)|pipx run|uv tool run)(?![\w./-])"
)
NPM_NAME, PYTHON_NAME = r"(?:@[\w.-]+/)?\w[\w.-]*", r"[A-Za-z0-9][\w.-]*"
LOCAL = re.compile(r"(^|@ *)(file:|git\+file:|[./~])|^[^:]*\.(tgz|tar\.gz|whl|zip|py)$")


class PackageSpec(msgspec.Struct, frozen=True):
    """What a command asks to have installed and run."""

    installer: Installer
    packages: tuple[str, ...]  # As written, such as `server@latest`.
    options: tuple[str, ...]  # For the installer.
    executable: str | None  # None: the package's own.
    arguments_from: int  # Where in the command the server's own arguments begin.

    @property
    def key(self) -> str:
        """Equal for commands that would install and run the same."""
        packages = [each.removesuffix("@latest") for each in self.packages]
        options = [each for each in self.options if not TRANSPORT.match(each)]
        what = self.installer, packages, options, self.executable
        return hashlib.sha256(msgspec.json.encode(what)).hexdigest()[:32]

    @property
    def text(self) -> str:
        """For people. It leaves out any login in a URL."""
        return without_login(" ".join(each.removesuffix("@latest") for each in self.packages))

    @property
    def floats(self) -> bool:
        """Whether it names one package, and leaves its version open."""
        name = NPM_NAME if self.installer == "npm" else rf"{PYTHON_NAME}(\[.*\])?"
        return len(self.packages) == 1 and bool(re.fullmatch(f"{name}(@latest)?", self.packages[0]))

    def leaves_open(self, name: str) -> bool:
        """Whether it allows every version of the package of this name."""
        own = re.sub(r"\[.*", "", self.text)
        return self.floats and re.sub(r"[-_.]+", "-", own.lower()) == re.sub(r"[_.]", "-", name)

    def at(self, version: str) -> tuple[str, ...]:
        """The packages to install for this version. A URL or a list of packages stays as it is."""
        name = NPM_NAME if self.installer == "npm" else rf"{PYTHON_NAME}(?:\[[^\]]*\])?"
        found = re.fullmatch(rf"({name})(?:[@<>=~! ][^:/]*)?", self.packages[0])
        if found is None or len(self.packages) > 1:
            return self.packages
        return (f"{found[1]}{'@' if self.installer == 'npm' else '=='}{version}",)


def without_login(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


def recognise(backend: Backend) -> PackageSpec | None:
    """What the backend's command asks for, if that is certain from its words alone."""
    words = (os.path.basename(backend.command[0]), *backend.command[1:]) if backend.command else ()
    for start, installer in SPELLINGS.items():
        if backend.install != "off" and words[: len(start)] == start:
            spec = _parse(installer, words, len(start))
            own = words[1 : spec.arguments_from] if spec else ()
            return None if any(map(references, own)) else spec
    return None


def fetches(backend: Backend) -> bool:
    """Whether its command seems to fetch a package."""
    return bool(FETCHERS.search(" ".join(backend.command)))


def fetches_at_each_start(backend: Backend) -> bool:
    """Whether it does so although the operator may expect the package to be installed once."""
    return fetches(backend) and backend.install != "off" and recognise(backend) is None


def is_local(spec: PackageSpec, launcher: Path, cwd: Path | None) -> bool:
    """Whether `npx` would run a program of the host's or of a project's, and fetch nothing."""
    if spec.installer != "npm":
        return False
    is_global = spec.executable is None and (launcher.parent / spec.packages[0]).is_file()
    folders = (cwd, *cwd.parents) if cwd else ()
    marks = (folder / name for folder in folders for name in ("package.json", "node_modules"))
    return is_global or any(map(os.path.exists, marks))


def _parse(installer: Installer, words: Sequence[str], index: int) -> PackageSpec | None:
    known = OPTIONS[installer]
    packages: list[str] = []
    options: list[str] = []
    while index < len(words) and words[index].startswith("-") and words[index] != "--":
        name, equals, value = words[index].partition("=")
        index += 1
        if name in f"{known.valued} {known.package}".split() or name.endswith(":registry"):
            if not equals:
                value, index = "".join(words[index : index + 1]), index + 1
            if name in known.package.split():
                packages.append(value)
            else:
                options += [f"{name}={value}"] if name.startswith("--") else [name, value]
            if value.startswith((".", "~")):  # A relative path.
                return None
        elif name in known.flags.split() and not equals:
            options.append(name)
        elif name not in known.ignored.split() or value not in ("", "true"):
            return None
    return _with_program(installer, words, index, packages, options)


def _with_program(
    installer: Installer, words: Sequence[str], index: int, packages: list[str], options: list[str]
) -> PackageSpec | None:
    """Read the word after the options, which names the package or its program."""
    separated = tuple(words[index : index + 1]) == ("--",)
    index += separated
    if index >= len(words):
        return None
    program, rest = words[index], words[index + 1 :]
    if words[0] == "npm" and not separated:  # npm itself reads the options before a `--`.
        if rest[:1] == ("--",):
            index += 1
        elif any(word.startswith("-") for word in rest):
            return None
    executable = program if packages else None
    if installer == "uv" and not packages:
        named = re.match(PYTHON_NAME, program)
        if not named or ":" in program or re.fullmatch(r"(python|pypy)[\d.]*", named[0]):
            return None
        executable = named[0]
    packages = packages or [program]
    if any(LOCAL.search(each) or each[:1] in ("", "-") for each in packages):
        return None
    return PackageSpec(installer, tuple(packages), tuple(options), executable, index + 1)
