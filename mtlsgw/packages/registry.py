"""Gathering the host's registry settings for an installer, which has a home of its own.

Without them, a private package's name would be asked of the public registry. Each installer gets
only the logins of its own registries.
"""

import configparser
import netrc
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from mtlsgw.egress.named import hosts_in
from mtlsgw.packages.spec import PackageSpec
from mtlsgw.settings.hosts import HostRule
from pki.errors import UserError

LOGIN = re.compile(r"_auth|_password|keyfile|\botp\b|://[^/\s]*@", re.IGNORECASE)
NPM_GLOBAL = re.compile(r"(?im)^\s*(?:npm_config_)?(prefix|globalconfig)\s*=\s*(/.*\S)")
# uv's variables that name the host's own folders, or that have nothing to do with installing.
UV_OWN = re.compile(r"UV_(\w*_DIR|LINK_MODE|ENV_FILE|NO_CACHE|PUBLISH_\w+)")
LOCAL_PATH = re.compile(r"""(?:^|[\s=,"'@]|file://)(/[^/\s,"'#][^\s,"'#]*)""")
# Comments, and settings that name the host's own folders.
NOT_FOR_INSTALLER = re.compile(
    r"\s*([#;]|[\w-]*(prefix|cache|dir|config|module)\s*=)", re.IGNORECASE
)
UV_INDEXES = ("index", "default-index", "index-url", "i", "extra-index-url", "no-index")
# pip's settings, and their names and separators in uv, which does not read pip's.
PIP_TO_UV = {
    "index-url": ("UV_DEFAULT_INDEX", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
}


class RegistrySettings(NamedTuple):
    """Variables for an installer, and files for its home."""

    env: dict[str, str]
    files: dict[str, str]


def registry_settings(
    spec: PackageSpec, own: Mapping[str, str], cwd: Path | None = None
) -> RegistrySettings:
    """The host's settings. The backend's own environment and `cwd` go before them."""
    variables = {**os.environ, **own}
    return _for_npm(variables, cwd) if spec.installer == "npm" else _for_uv(variables, spec)


def is_login(name: str, value: str) -> bool:
    """Whether a variable is an installer's, and holds a login. No server needs that."""
    is_installers = name.upper().startswith(("NPM_CONFIG_", "UV_", "PIP_"))
    return is_installers and bool(LOGIN.search(f"{name}={value}"))


def without_logins(settings: RegistrySettings) -> RegistrySettings:
    """npm's settings, for running the packages' own install scripts."""
    lines = settings.files[".npmrc"].splitlines(keepends=True)
    env = {k: v for k, v in settings.env.items() if k.lower().startswith("npm_config_")}
    return RegistrySettings(
        {name: value for name, value in env.items() if not is_login(name, value)},
        {".npmrc": "".join(line for line in lines if not LOGIN.search(line))},
    )


def paths_in(settings: RegistrySettings, spec: PackageSpec) -> set[Path]:
    """The local files that an installer is pointed to, such as a CA, wheels or a Python."""
    files = (text for name, text in settings.files.items() if name != ".netrc")
    lines = [line for text in files for line in text.splitlines()]
    lines += [*(f"{name}={value}" for name, value in settings.env.items()), *spec.options]
    wanted = [line for line in (*lines, *spec.packages) if not NOT_FOR_INSTALLER.match(line)]
    wanted += _global_npmrcs(settings)
    return {Path(unquote(path)) for line in wanted for path in LOCAL_PATH.findall(line)} | {
        Path(value) for line in wanted if os.path.isabs(value := line.rpartition("=")[2].strip())
    }


def registry_hosts(settings: RegistrySettings, program: str) -> list[HostRule]:
    """The hosts in an installer's settings, and in the system's files that it reads by itself."""
    files = ["/etc/uv/uv.toml", "/etc/npmrc", f"{Path(program).parent.parent}/etc/npmrc"]
    files += _global_npmrcs(settings)
    texts = [_as_text(settings), *(_read(file) for file in files if os.access(file, os.R_OK))]
    lines = [line.strip() for text in texts for line in text.splitlines()]
    return hosts_in(("", line) for line in lines if not line.startswith(("#", ";")))


def _global_npmrcs(settings: RegistrySettings) -> list[str]:
    found = NPM_GLOBAL.findall(_as_text(settings))
    return [f"{path}/etc/npmrc" if key.lower() == "prefix" else path for key, path in found]


def _as_text(settings: RegistrySettings) -> str:
    variables = (f"{name}={value}" for name, value in settings.env.items())
    return "\n".join([*variables, *settings.files.values()])


def _for_npm(variables: Mapping[str, str], cwd: Path | None) -> RegistrySettings:
    env = {k: v for k, v in variables.items() if k.lower().startswith("npm_config_")}
    named = [env.pop(name) for name in list(env) if name.lower() == "npm_config_userconfig"]
    npmrc = _read(named[-1] if named else "~/.npmrc")
    npmrc += "\n" + _read(f"{cwd}/.npmrc") if cwd else ""  # A later line wins.
    used = re.findall(r"\$\{(\w+)\??\}", npmrc)  # As in `_authToken=${NPM_TOKEN}`.
    env |= {name: variables[name] for name in used if name in variables}
    return RegistrySettings(env, {".npmrc": npmrc})


def _for_uv(variables: Mapping[str, str], spec: PackageSpec) -> RegistrySettings:
    env = {k: v for k, v in variables.items() if k.startswith("UV_") and not UV_OWN.fullmatch(k)}
    folder = variables.get("XDG_CONFIG_HOME", "~/.config")
    files = env.pop("UV_CONFIG_FILE", f"{folder}/uv/uv.toml"), "/etc/uv/uv.toml"
    stated = {name[3:].lower().replace("_", "-") for name in env}
    stated.update(option.partition("=")[0].lstrip("-") for option in spec.options)
    if stated.union(*map(_keys_of, files)).isdisjoint(UV_INDEXES):
        env = _from_pip(variables, folder) | env
    own, system = map(_read, files)
    mentioned = " ".join([own, system, *env.values(), *spec.options, *spec.packages])
    logins = _logins_for(mentioned, variables.get("NETRC", "~/.netrc"))
    return RegistrySettings(env, {".config/uv/uv.toml": own, ".netrc": logins})


def _keys_of(file: str) -> set[str]:
    try:
        return set(tomllib.loads(_read(file)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"cannot understand {file}: {error}") from None


def _from_pip(variables: Mapping[str, str], folder: str) -> dict[str, str]:
    files = ["/etc/pip.conf", "~/.pip/pip.conf", f"{folder}/pip/pip.conf"]
    parser, env = configparser.RawConfigParser(), {}
    for file in filter(None, [*files, variables.get("PIP_CONFIG_FILE")]):
        try:
            parser.read_string(_read(file))
        except configparser.Error:  # Its message may quote a password.
            raise UserError(f"cannot understand {file}; correct it") from None
    for option, (name, separator) in PIP_TO_UV.items():
        spellings = option, option.replace("-", "_")
        found = [parser.get(s, o, fallback="") for s in ("install", "global") for o in spellings]
        if value := next(filter(None, [variables.get(f"PIP_{spellings[1].upper()}"), *found]), ""):
            env[name] = separator.join(value.split())
    return env


def _logins_for(settings: str, file: str) -> str:
    """The entries of a netrc file for the hosts of the URLs in `settings`."""
    hosts = set(re.findall(r"://(?:[^/@\s]*@)?([\w.-]+)", settings))
    with suppress(FileNotFoundError):
        try:
            entries = netrc.netrc(os.path.expanduser(file)).hosts
        except netrc.NetrcParseError as error:
            raise UserError(f"cannot understand line {error.lineno} of {error.filename}") from None
        return "".join(
            f"machine {host} login {_quoted(login)} password {_quoted(password)}\n"
            for host, (login, _, password) in entries.items()
            if host in hosts
        )
    return ""


def _quoted(word: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def _read(path: str) -> str:
    """A file's text, or none if it is missing. One that cannot be read is an error."""
    try:
        return Path(path).expanduser().read_text("utf-8-sig", "replace")
    except FileNotFoundError:
        return ""
