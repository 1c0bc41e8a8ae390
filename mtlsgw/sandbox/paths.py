"""Finding the paths that a sandbox must hide or allow, and the environment of a child.

`rules` explains how they are enforced.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from mtlsgw.secrets.broker import credentials_folder
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.model import Config
from mtlsgw.settings.stored_identities import identities_folder
from mtlsgw.settings.templates import PLACEHOLDER, is_personal, references

# Each names a file or folder of public certificates.
CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
)
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
INHERITED = (
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME"),
    *CERTIFICATE_VARIABLES,
    *PROXY_VARIABLES,
    *(name.lower() for name in PROXY_VARIABLES),
)

CA_KEY = "ca-key.pem"
KEY_NAMES = ("key.pem", "identity.p12", CA_KEY)
PROGRAM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/gnu/store")
# What any program may read. The rest of /etc can hold other services' passwords.
IN_ETC = (
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/java", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
    *("resolv.conf", "hosts", "host.conf", "hostname", "gai.conf", "services", "protocols"),
    *("nsswitch.conf", "passwd", "group", "os-release", "lsb-release", "debian_version"),
    *("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "alternatives", "mtab"),
    *("localtime", "timezone", "locale.alias", "mime.types", "magic", "terminfo", "fonts"),
    *(
        "gitconfig",
        "npmrc",
        "pip.conf",
        "uv",
        "xdg/pip",
        "xdg/uv",
        "chromium",
        "chromium.d",
        "perl",
        "php",
    ),
    *("ssh/ssh_config", "ssh/ssh_known_hosts"),
)
VERSIONED_IN_ETC = ("python3*", "java*", "ImageMagick*", "ld-musl-*")
SYSTEM = (
    *PROGRAM_FOLDERS,
    *("/proc", "/sys/devices", "/sys/bus", "/sys/class", "/sys/kernel/mm", "/sys/fs/cgroup"),
    *("/var/cache/fontconfig", "/var/lib/ca-certificates"),
    *(f"/etc/{name}" for name in IN_ETC),
)
# A program or script directly in one of these does not make the rest of it readable.
GENERAL = (
    "/",
    "/etc",
    "/home",
    "/mnt",
    "/opt",
    "/run",
    "/srv",
    "/tmp",
    "/var",
    "/var/lib",
    "/var/tmp",
)
GENERAL_IN_HOME = (".local", ".config", "Desktop", "Documents", "Downloads")
# Each names parts of a program's installation. Without its settings, an installer would ask the
# public registry for a private package.
LIBRARY_VARIABLES = (
    "PYTHONPATH",
    "NODE_PATH",
    "LD_LIBRARY_PATH",
    "CLASSPATH",
    "UV_PYTHON",
    "UV_CONFIG_FILE",
    "PIP_CONFIG_FILE",
    "NPM_CONFIG_USERCONFIG",
    "NPM_CONFIG_GLOBALCONFIG",
)
# A certificate or a token in one of these does not make it a folder of secrets.
PUBLIC = ("/", "/etc", "/etc/ssl", "/run", "/tmp", *SYSTEM)
# Where programs keep their user's keys and tokens: in the home, and in its folder of settings.
# They stay hidden from a backend that is given the whole home.
LOGINS_IN_HOME = (
    *(".ssh", ".gnupg", ".pki", ".password-store", ".local/share/keyrings", ".mozilla"),
    *(".aws", ".azure", ".kube", ".docker", ".vault-token", ".pgpass", ".my.cnf"),
    *(".netrc", ".git-credentials", ".npmrc", ".pypirc", ".cargo/credentials.toml", ".env"),
    *(".profile", ".bash_profile", ".bashrc", ".zshenv", ".zshrc", ".*_history"),
    *(".claude", ".claude.json", ".claude.json.*.bak", ".cursor", ".codex", ".gemini"),
)
LOGINS_IN_SETTINGS = ("gcloud", "gh", "google-chrome", "chromium", "Claude", "Code")

SOURCE_ROOT = Path(__file__).resolve().parents[2]
OWN_PACKAGES = (SOURCE_ROOT / "mtlsgw", SOURCE_ROOT / "pki")
GLOBAL_NPMRC = "etc/npmrc"  # In npm's prefix.
# Each names a prefix, of which a program needs only this part.
PREFIX_VARIABLES = {"NPM_CONFIG_PREFIX": GLOBAL_NPMRC, "PYTHONUSERBASE": "lib"}
BESIDE_BIN = ("bin", "lib", "lib64", "libexec", "pyvenv.cfg", GLOBAL_NPMRC)
# More of a prefix that belongs to one installation: Python's, Node's, conda's, Homebrew's, a JDK.
IN_OWN_PREFIX = (
    *("share", "include", "etc", "ssl", "conda-meta", "Cellar", "opt"),
    *("conf", "release", "pkg"),
)
SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".sh")
PROJECT_FILES = ("package.json", "pyproject.toml")
MAX_INTERPRETERS = 4


@dataclass(frozen=True, kw_only=True)
class SandboxAccess:
    """What one child may access.

    The three sets have their links resolved. The other paths are as they were configured.
    """

    protected: frozenset[Path]  # Nothing in these can be allowed.
    hidden: frozenset[Path]  # Denied, but a path further inside can be allowed.
    unsafe: frozenset[Path]  # Children can write here, so links here are not trusted.
    read: tuple[Path, ...]
    write: tuple[Path, ...]
    named: tuple[Path, ...]  # Its `cwd`, and the words of its command that may be paths.
    libraries: tuple[Path, ...] = ()  # See `named_in`.
    create: tuple[Path, ...]  # Folders to make if they are missing.
    connect: tuple[int, ...] | None  # TCP ports. None allows all.
    unix_sockets: bool


def real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def within(path: Path, folders: Iterable[Path]) -> bool:
    text = f"{path}/"  # Far quicker than `is_relative_to`, and each start makes thousands of tests.
    return any(text.startswith(str(folder).rstrip("/") + "/") for folder in folders)


# The environment. A child inherits very little of the gateway's.


def base_environment(home: Path) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    return {"LANG": "C.UTF-8", **inherited, "PATH": search_path(), "HOME": str(home)}


def search_path() -> str:
    """The gateway's PATH, then the folder of its interpreter, where pip puts servers beside it."""
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    return os.pathsep.join(dict.fromkeys(filter(os.path.isabs, folders)))


# What is kept from a child.


def protected_paths(config: Config, watched: Iterable[Path]) -> frozenset[Path]:
    """The paths that no setting can allow: configuration, state, keys and secrets' files."""
    settings = config.settings
    paths = [config.path, settings.state_dir, settings.tls.key, *watched]
    paths += filter(None, [credentials_folder()])
    for folder in _folders_of(_trust_files(config)):
        # OpenSSL's and Easy-RSA's layouts keep the key in `private`.
        above = [folder.parent / "private"] if folder.name in ("certs", "crl") else []
        paths += filter(os.path.exists, [folder / CA_KEY, folder / "private", *above])
    return frozenset(map(real, paths)) - {Path("/private")}


def hidden_paths(config: Config, watched: Iterable[Path]) -> frozenset[Path]:
    """The folders that are hidden by default, mostly because protected files lie in them."""
    secret_files = [*_trust_files(config), config.settings.tls.key, *watched]
    folders = _folders_of(secret_files) - set(map(real, PUBLIC))
    own = _folders_of([config.path]) - set(map(real, SYSTEM))
    devices = Path("/dev")  # Disks and terminals.
    return frozenset({*folders, *own, real(identities_folder()), devices})


def login_paths() -> set[Path]:
    """Where the gateway's user keeps keys and tokens.

    A link to /dev/null or into the system's folders is left out, so that its target stays readable.
    """
    home, settings = Path(os.path.expanduser("~")), identities_folder().parents[1]
    found = [home / name for pattern in LOGINS_IN_HOME for name in glob(pattern, root_dir=home)]
    paths = map(real, [*found, *(settings / name for name in LOGINS_IN_SETTINGS)])
    there = (path for path in paths if os.path.isfile(path) or os.path.isdir(path))
    return {path for path in there if not within(path, map(Path, SYSTEM))}


def _trust_files(config: Config) -> list[Path]:
    trust = config.settings.trust
    return [*trust.ca, *(Path(crl) for crl in trust.crl if os.path.isabs(crl))]


def _folders_of(files: Iterable[Path]) -> set[Path]:
    """The folders that hold these files. For a link, both its own and its target's."""
    return {folder for file in files for folder in (real(file.parent), real(file).parent)}


def writable_roots(config: Config) -> frozenset[Path]:
    """The paths under which any sandboxed child can write."""
    sandboxes = (backend.sandbox for backend in config.settings.backends.values())
    texts = (text for box in sandboxes if isinstance(box, Sandbox) for text in box.write)
    roots = (fixed_part(config, text) for text in texts if not in_home(text))
    return frozenset(map(real, [config.settings.state_dir, *roots]))


def per_identity_parents(config: Config, backend: Backend) -> Iterator[Path]:
    """Yield each folder that holds a folder per identity: /srv/docs for /srv/docs/{{cert:name}}."""
    for where, text in backend.templates():
        if where == "command":
            text = split_option(text)[1]
        a_path = where != "command" or text.startswith(("/", "./", "../"))
        if where != "env" and a_path and is_personal(text) and not in_home(text):
            yield real(fixed_part(config, text))


def fixed_part(config: Config, text: str) -> Path:
    """The path up to the first segment that has a template."""
    found = PLACEHOLDER.search(text)
    fixed = os.path.dirname(text[: found.start()]) if found else text
    return config.path.parent / os.path.expanduser(fixed)


def in_home(text: str) -> bool:
    """Whether the text uses the `{{home}}` template."""
    return ("home", "") in references(text)


def split_option(word: str) -> tuple[str, str]:
    """Split `--db=./x` into `--db=` and `./x`. Any other word is all value."""
    option, equals, value = word.partition("=")
    return (option + equals, value) if word.startswith("-") and equals else ("", word)


# What a program needs to run. These files may lie in a hidden folder, such as a home.


def system_files() -> Iterator[Path]:
    yield from map(Path, SYSTEM)
    yield from (Path(path) for pattern in VERSIONED_IN_ETC for path in glob(f"/etc/{pattern}"))


def is_general(folder: Path) -> bool:
    """Whether a folder holds all kinds of things, as a home does."""
    home = folder.parent if folder.name in GENERAL_IN_HOME else folder
    is_home = home.parent == Path("/home") or home in (Path("/root"), real(os.path.expanduser("~")))
    return is_home or str(folder) in GENERAL


def named_in(env: Mapping[str, str]) -> Iterator[Path]:
    """Yield the certificates and parts of an installation that these variables name."""
    for name, value in env.items():
        if name.upper() in (*CERTIFICATE_VARIABLES, *LIBRARY_VARIABLES):
            yield from map(Path, filter(os.path.isabs, value.split(os.pathsep)))
        elif name.upper() in PREFIX_VARIABLES and os.path.isabs(value):
            yield Path(value, PREFIX_VARIABLES[name.upper()])


def is_program(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file() and os.access(path, os.X_OK):
            with path.open("rb") as file:
                return file.read(4).startswith((b"#!", b"\x7fELF"))
    return False


def program_files(
    program: Path, search_path: str, unsafe: frozenset[Path], depth: int = MAX_INTERPRETERS
) -> Iterator[Path]:
    """Yield the program, its installation, and the same for its interpreter.

    For a program in an unsafe folder, yield only its own path: a child could have written it so as
    to gain access to more.
    """
    yield program
    if depth == 0 or within(real(program.parent), unsafe) or within(real(program), unsafe):
        return
    for file in {program, real(program)}:
        yield from installation(file.parent, unsafe)
        yield from script_files(file)
        yield from _editable_packages(file.parent.parent, unsafe)
    if is_ours(program):
        yield from OWN_PACKAGES  # An editable install keeps them outside its environment.
    if interpreter := _interpreter(program, search_path):
        yield from program_files(interpreter, search_path, unsafe, depth - 1)


def is_ours(program: Path) -> bool:
    """Whether it belongs to the Python environment that the gateway runs in."""
    return real(program.parent.parent) == real(sys.prefix)


def installation(folder: Path, unsafe: frozenset[Path]) -> Iterator[Path]:
    """Yield a folder of programs, and the folders that belong with it.

    That is never the whole prefix, since ~/.local/bin has the private ~/.local/share beside it.
    """
    yield from _with_siblings(folder)
    # A virtual environment names the folder of the Python that it was made from.
    for base in re.findall(
        r"(?m)^home *= *(/.*?)\s*$", _text(folder.parent / "pyvenv.cfg", unsafe)
    ):
        yield from _with_siblings(Path(base))


def _with_siblings(folder: Path) -> Iterator[Path]:
    yield folder
    if folder.name == "bin":
        more = () if is_general(real(folder.parent)) else IN_OWN_PREFIX
        yield from (folder.parent / name for name in (*BESIDE_BIN, *more))
    elif folder.name == "shims":  # A version manager's.
        yield folder.parent


def _editable_packages(prefix: Path, unsafe: frozenset[Path]) -> Iterator[Path]:
    """Yield the source folders of a Python environment's editable installs."""
    for packages in prefix.glob("lib/python*/site-packages"):
        for file in packages.glob("*.pth"):
            yield from map(Path, re.findall(r"(?m)^(/.*?)\s*$", _text(file, unsafe)))
        for file in packages.glob("_*editable*.py"):  # An import hook, with the paths as strings.
            for path in re.findall(r"""["'](/[^"'\n]+)["']""", _text(file, unsafe)):
                yield from (Path(path), Path(f"{path}.py"))


def _text(file: Path, unsafe: frozenset[Path]) -> str:
    """Empty if the file is missing, or if a child could have written it."""
    with suppress(OSError):
        if file.is_file() and not within(file, unsafe) and not within(real(file), unsafe):
            return os.fsdecode(file.read_bytes()).replace("\0", "")
    return ""


def script_files(file: Path) -> Iterator[Path]:
    """Yield what a script may import: its folder, its project, and Node's packages above it."""
    if file.suffix not in SCRIPTS and "node_modules" not in file.parts:
        return
    yield file.parent
    for folder in file.parents:
        yield from (folder / "node_modules", folder / "package.json")
    for folder in file.parents[:3]:
        if any(os.path.exists(folder / name) for name in PROJECT_FILES):
            yield folder
            return


def _interpreter(program: Path, search_path: str) -> Path | None:
    """The program that a `#!` line names, directly or through `env`."""
    with suppress(OSError):
        if not program.is_file():
            return None
        with program.open("rb") as file:
            if found := re.match(rb"#!\s*(?:\S*/env\s+(?:-\S+\s+)*)?(\S+)", file.read(256)):
                path = shutil.which(os.fsdecode(found[1]).replace("\0", ""), path=search_path)
                return Path(path) if path else None
    return None
