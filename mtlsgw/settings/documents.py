"""Reading a YAML file that a person wrote into typed settings.

pki.yaml_tree gives a tree of text. The expected type then decides what each text means: `no` is
false where a boolean is expected, and stays "no" where a string is. A msgspec Struct is read from
keys with values, and a type with a `parse` method from one text.

Reading goes on after an error, so that one ConfigError lists every error with its line.
"""

import difflib
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from mtlsgw.settings.templates import PLACEHOLDER, is_mistyped
from mtlsgw.settings.units import MIB
from pki import yaml_tree
from pki.errors import UserError
from pki.yaml_tree import NULLS, LineError, Mapping, Node, Scalar, Sequence, is_blank, is_null

T = TypeVar("T")

MAX_FILE_SIZE = 4 * MIB
MISTYPED = (
    "a template here is mistyped; write it as in {{cert:name}}: two braces each side, and no space"
    " in the name"
)
DIALECT = yaml_tree.Dialect(
    unquoted=PLACEHOLDER,
    check_text=lambda text: MISTYPED if is_mistyped(text) else None,
    max_aliased=1_000_000,
)

_SHAPE_NAMES = {Scalar: "a single value", Sequence: "a list", Mapping: "keys with values"}

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,999})")
_NUMBER = re.compile(_INTEGER.pattern + r"(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class ConfigError(UserError):
    """Every error in a file. Each of `problems` names the file, and the line if there is one."""

    def __init__(self, problems: list[str]) -> None:
        heading = [f"{len(problems)} problems:"] if len(problems) > 1 else []
        super().__init__("\n  ".join(heading + problems))
        self.problems = problems


@dataclass(frozen=True, slots=True)
class Location:
    """Where a value is in the file, and the list that collects the file's errors.

    If `errors` grows while a value is read, that value is invalid and must not be used.
    """

    folder: Path  # Relative paths start here.
    errors: list[LineError]
    line: int = 1
    name: str = ""  # As in backends.files.command[0].

    def key(self, key: str, line: int) -> "Location":
        shown = key if key.isprintable() else repr(key)
        return replace(self, line=line, name=f"{self.name}.{shown}" if self.name else shown)

    def item(self, index: int, line: int) -> "Location":
        return replace(self, line=line, name=f"{self.name}[{index}]")

    def add_error(self, text: str) -> None:
        self.errors.append(LineError(self.line, f"{self.name}: {text}" if self.name else text))


def read_file(path: Path, if_missing: str) -> bytes:
    """Read a file of limited size. `if_missing` is the advice to give if it does not exist."""
    try:
        with path.open("rb") as file:
            source = file.read(MAX_FILE_SIZE + 1)
    except FileNotFoundError:
        raise ConfigError([f"{path} does not exist; {if_missing}"]) from None
    except OSError as error:
        raise ConfigError([f"{path} cannot be read: {error.strerror}"]) from None
    if len(source) > MAX_FILE_SIZE:
        message = f"{path} is larger than {MAX_FILE_SIZE // MIB} MiB; is it the right file?"
        raise ConfigError([message])
    return source


def parse_document(
    path: Path, source: bytes, kind: type[T], *checks: Callable[[Node, Location], None]
) -> T:
    """Read `source` as a `kind`, or raise ConfigError.

    Each of `checks` gets the whole tree and may add errors. It runs even if there are some already.
    """
    errors: list[LineError] = []
    try:
        tree = yaml_tree.read_tree(source, errors, DIALECT)
    except yaml_tree.FatalError as fatal:
        errors.append(fatal.error)
    else:
        location = Location(path.absolute().parent, errors, tree.line)
        value: T = read_value(tree, kind, location)
        for check in checks:
            check(tree, location)
        if not errors:
            return value
    in_order = sorted(dict.fromkeys(errors), key=lambda error: error.line)
    raise ConfigError([f"{path}, line {line}: {text}" for line, text in in_order])


# Reading one text. Each function raises ValueError with a message for the user.


def read_scalar(text: str, kind: Any, folder: Path) -> Any:
    if get_origin(kind) is Literal:
        return _choice(text, {str(option): option for option in get_args(kind)})
    if hasattr(kind, "parse"):
        return kind.parse(text)
    if kind is Path:
        return read_path(text, folder)
    return {bool: _boolean, int: _integer, float: _number}.get(kind, kind)(text)


def read_untyped(text: str) -> Any:
    """Read unquoted text that may be of any type as JSON would: `no` and `0123` stay text."""
    if text in NULLS:
        return None
    if text.lower() in ("true", "false"):
        return _boolean(text)
    if _INTEGER.fullmatch(text):
        return int(text)
    return _number(text) if _NUMBER.fullmatch(text) else text


def read_path(text: str, folder: Path) -> Path:
    if not text.strip():
        raise ValueError("the path is empty")
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"the home folder in {text!r} is unknown; write the whole path") from None


def closest(text: str, options: Collection[str]) -> str | None:
    """The option that `text` is most likely a misspelling of, if any."""
    return next(iter(difflib.get_close_matches(text[:100].lower(), options, n=1)), None)


def _choice(text: str, options: dict[str, Any]) -> Any:
    if text in options:
        return options[text]
    guess = closest(text, options)
    advice = f"did you mean {guess!r}?" if guess else f"write {' or '.join(options)}"
    raise ValueError(f"{text!r} is not a choice here; {advice}")


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{text!r} is neither true nor false")
    return _BOOLEANS[text.lower()]


def _integer(text: str) -> int:
    if not _INTEGER.fullmatch(text.replace("_", "")):
        raise ValueError(f"{text!r} is not a whole number; write digits only, with no leading zero")
    return int(text)


def _number(text: str) -> float:
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{text!r} is not a number; write it as in 2 or 0.5")
    if not math.isfinite(float(text)):
        raise ValueError(f"{text!r} is too large for a number; if it is text, put quotes around it")
    return float(text)


# Reading a node of the tree


def read_value(node: Node, kind: Any, location: Location) -> Any:
    """Read `node` as a `kind`. Errors are added to `location` instead of being raised."""
    try:
        return _read(node, kind, location)
    except (ValueError, OverflowError, UserError) as error:
        location.add_error(str(error))
        return None


def _read(node: Node, kind: Any, location: Location) -> Any:
    if get_origin(kind) is Annotated:
        return _constrained(node, kind, location)
    if get_origin(kind) in (Union, UnionType):
        return _one_of(node, get_args(kind), location)
    if is_blank(node):
        return _blank(kind, location)
    if kind in (Any, object):
        return _untyped(node, location)
    if _shape(kind) is Sequence:
        return _list(node, kind, location)
    if _shape(kind) is Mapping and isinstance(node, Mapping):
        return (_section if _is_section(kind) else _dictionary)(node, kind, location)
    if _shape(kind) is Scalar and isinstance(node, Scalar):
        return read_scalar(node.text, kind, location.folder)
    raise ValueError(f"expected {_SHAPE_NAMES[_shape(kind)]}, found {_SHAPE_NAMES[type(node)]}")


def _is_section(kind: Any) -> bool:
    return isinstance(kind, msgspec.StructMeta) and not hasattr(kind, "parse")


def _shape(kind: Any) -> type:
    """The class of node that a value of this type is written as."""
    origin = get_origin(kind) or kind
    if origin is Annotated:
        return _shape(get_args(kind)[0])
    if origin in (tuple, list):
        return Sequence
    return Mapping if origin is dict or _is_section(kind) else Scalar


def _blank(kind: Any, location: Location) -> Any:
    """Read a key with no value, as when all under it is commented out, as empty."""
    if _shape(kind) is Scalar:
        raise ValueError("has no value; write one after a colon and a space, or remove the key")
    empty = Mapping(location.line, {}) if _shape(kind) is Mapping else Sequence(location.line, [])
    return _read(empty, kind, location)


def _constrained(node: Node, kind: Any, location: Location) -> Any:
    errors_before = len(location.errors)
    bare, *constraints = get_args(kind)
    value = _read(node, bare, location)
    if len(location.errors) == errors_before:
        for meta in (meta for meta in constraints if isinstance(meta, msgspec.Meta)):
            _check(value, meta)
    return value


def _check(value: Any, meta: msgspec.Meta) -> None:
    plain: Any = next(t for t in (int, float, str, dict, list) if isinstance(value, t) or t is list)
    try:
        msgspec.convert(plain(value), Annotated[plain, meta])
    except msgspec.ValidationError as error:
        wanted = re.sub(r"^Expected `\w+`", "expected a value", str(error))
        raise ValueError(wanted) from None


def _one_of(node: Node, kinds: tuple[Any, ...], location: Location) -> Any:
    """Read a union: the first member that fits, or else the errors of the one with fewest."""
    if NoneType in kinds and is_null(node):
        return None
    attempts = []
    for kind in _candidates(node, kinds):
        trial = replace(location, errors=[])
        value = read_value(node, kind, trial)
        if not trial.errors:
            return value
        attempts.append(trial.errors)
    fewest = min(attempts, key=len)
    location.errors.extend(fewest)
    return None


def _candidates(node: Node, union: tuple[Any, ...]) -> list[Any]:
    """The union's members that have the node's shape. `str` fits any text, so it comes last."""
    kinds = sorted((kind for kind in union if kind is not NoneType), key=lambda kind: kind is str)
    if is_blank(node):
        # A blank is never read as an empty list: `connect:` could mean any port, or none.
        return [kind for kind in kinds if _shape(kind) is Mapping] or [str]
    alike = [kind for kind in kinds if _shape(kind) is type(node)]
    return alike or [kind for kind in kinds if _shape(kind) is Sequence] or kinds


def _untyped(node: Node, location: Location) -> Any:
    if isinstance(node, Scalar):
        return read_untyped(node.text) if node.plain else node.text
    return _read(node, list if isinstance(node, Sequence) else dict, location)


def _list(node: Node, kind: Any, location: Location) -> Any:
    """Read a list. One value counts as a list of one, unless it looks like several."""
    build, item_kind = get_origin(kind) or kind, (*get_args(kind), Any)[0]
    if isinstance(node, Sequence):
        items = enumerate(node.items)
        return build(read_value(n, item_kind, location.item(i, n.line)) for i, n in items)
    if isinstance(node, Scalar) and node.plain:
        separators = "," if item_kind is Path else r"[,\s]"
        if node.text in NULLS or re.search(separators, PLACEHOLDER.sub("", node.text)):
            raise ValueError(
                "expected a list; write [first, second], or put quotes around one item"
            )
    return build([read_value(node, item_kind, location)])


def _dictionary(node: Mapping, kind: Any, location: Location) -> dict[Any, Any]:
    key_kind, value_kind = get_args(kind) or (str, Any)
    result = {}
    for key, (line, value) in node.entries.items():
        here = location.key(key, line)
        name = read_value(Scalar(line, key, plain=False), key_kind, here)
        result[name] = read_value(value, value_kind, here)
    return result


@cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(kind)}


def _section(node: Mapping, kind: Any, location: Location) -> Any:
    errors_before, fields = len(location.errors), _fields(kind)
    unknown = ((key, entry.line) for key, entry in node.entries.items() if key not in fields)
    misspelt = {_report_unknown(key, fields, location.key(key, line)) for key, line in unknown}
    values = {}
    for key, field in fields.items():
        if entry := node.entries.get(key):
            values[field.name] = read_value(entry.value, field.type, location.key(key, entry.line))
        elif field.default is not msgspec.NODEFAULT:
            values[field.name] = _absolute(field.default, location.folder)
        elif field.required and key not in misspelt:
            location.add_error(f"{key!r} is missing")
    return kind(**values) if len(location.errors) == errors_before else None


def _report_unknown(key: str, fields: dict[str, FieldInfo], location: Location) -> str | None:
    """Report a key that the section lacks, and return the one that was probably meant."""
    guess = closest(key, fields)
    if parents := [name for name, field in fields.items() if key in _keys_within(field.type)]:
        guess, advice = None, f"it belongs under {parents[0]!r}, so check its indentation"
    elif key == "args" and "command" in fields:  # As in MCP clients' files.
        guess, advice = None, "arguments go in 'command', as in [npx, -y, some-server]"
    elif guess:
        advice = f"did you mean {guess!r}?"
    else:
        advice = f"the keys here are {', '.join(fields)}"
    location.add_error(f"unknown key; {advice}")
    return guess


def _keys_within(kind: Any) -> list[str]:
    if _is_section(kind):
        return list(_fields(kind))
    return [key for member in get_args(kind) for key in _keys_within(member)]


def _absolute(default: Any, folder: Path) -> Any:
    """A default value, with its relative paths resolved against the file's folder."""
    if isinstance(default, Path):
        return folder / default
    if type(default) is tuple:
        return tuple(_absolute(item, folder) for item in default)
    if isinstance(default, msgspec.Struct):
        values = msgspec.structs.asdict(default)
        return type(default)(**{name: _absolute(value, folder) for name, value in values.items()})
    return default
