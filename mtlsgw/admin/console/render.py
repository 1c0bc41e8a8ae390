"""Rendering the console's pages: the template filters, and the security headers."""

import base64
import hashlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib import resources
from itertools import islice
from typing import Any

import jinja2
import msgspec
import trio
from markupsafe import Markup, escape

from mtlsgw.audit.format import parse_stamp
from mtlsgw.gateway.http import Headers, HttpExchange
from mtlsgw.protocol.visible import CLOSE, OPEN, visible
from pki.durations import describe_moment
from pki.names import counted

# Template filters. Times are in UTC, as in the audit log.

MARK = re.compile(rf"{OPEN}U\+[0-9A-F]+{CLOSE}")
UNMARKED = re.compile(f"[^{OPEN}{CLOSE}]+")  # A preview comes with its marks already made.


def as_text(value: object) -> str:
    """The text with invisible and right-to-left characters made visible. Lines are kept."""
    if not isinstance(value, str):
        value = "" if value is None else msgspec.json.encode(value).decode()
    if value.isascii() and value.isprintable():
        return value
    return UNMARKED.sub(lambda run: visible(run[0], lines=True), value)


def marked(text: str) -> Markup:
    """A preview's text, with the numbers that stand for invisible characters picked out."""
    return Markup(MARK.sub(r"<mark>\g<0></mark>", str(escape(text))))


def utc(moment: float | str, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    try:
        return datetime.fromtimestamp(_seconds(moment), UTC).strftime(form)
    except ValueError:  # A damaged record is still worth showing.
        return str(moment)


def second_after(stamp: str) -> str:
    try:
        return utc(parse_stamp(stamp) + 1, "%Y-%m-%dT%H:%M:%S")
    except ValueError:  # A damaged record is still worth showing.
        return ""


def relative(moment: float | str) -> str:
    seconds, now = _seconds(moment), time.time()
    return "just now" if 0 <= now - seconds < 2 else describe_moment(seconds, now)


def size(count: float) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20))
    unit, worth = next((each for each in units if count >= each[1]), ("KiB", 2**10))
    return f"{count / worth:,.1f} {unit}"


def _seconds(moment: float | str) -> float:
    return parse_stamp(moment) if isinstance(moment, str) else moment


FILTERS: dict[str, Callable[..., Any]] = {
    "marked": marked,
    "utc": utc,
    "second_after": second_after,
    "relative": relative,
    "counted": counted,
    "size": size,
    "number": "{:,}".format,
}


# Pages

# In the page itself, because a refused certificate could not fetch it.
STYLE = resources.files(__package__).joinpath("style.css").read_text("utf-8")
STYLE_HASH = base64.b64encode(hashlib.sha256(STYLE.encode()).digest())
POLICY = (
    b"default-src 'none'; style-src 'sha256-%b'; img-src data:; form-action 'self'; "
    b"base-uri 'none'; frame-ancestors 'none'" % STYLE_HASH
)
HEADERS = [
    (b"content-type", b"text/html; charset=utf-8"),
    (b"content-security-policy", POLICY),
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"same-origin"),  # Under no-referrer, our own forms' Origin is null.
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]

PIECES_PER_TURN = 64

_turn = trio.Lock()


@dataclass(frozen=True)
class HtmlPage:
    """A template, with its values and the HTTP status."""

    template: str
    values: dict[str, Any] = field(default_factory=dict)
    status: int = 200


@dataclass(frozen=True)
class Redirect:
    """Sends the browser to another page, so that a reload does not repeat a change."""

    location: str


async def show(exchange: HttpExchange, page: HtmlPage | Redirect, **shared: Any) -> None:
    if isinstance(page, Redirect):
        return await _send(exchange, 303, b"", [(b"location", page.location.encode())])
    async with _turn:
        body = await _render(page.template, shared | page.values)
    await _send(exchange, page.status, body)


async def _render(name: str, values: dict[str, Any]) -> bytes:
    """Render a piece at a time. In a thread, it would keep calls waiting for the interpreter."""
    template = _environment().get_template(f"{name}.html")
    pieces, done = template.generate(values, now=time.time()), []
    while some := list(islice(pieces, PIECES_PER_TURN)):
        done += some
        await trio.lowlevel.checkpoint()
    return "".join(done).encode()


async def _send(exchange: HttpExchange, status: int, body: bytes, more: Headers = ()) -> None:
    exchange.answered = True
    headers = [(b"content-length", b"%d" % len(body)), *HEADERS, *more]
    await exchange.send({"type": "http.response.start", "status": status, "headers": headers})
    await exchange.send({"type": "http.response.body", "body": body})


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= FILTERS
    environment.globals["style"] = Markup(STYLE)
    return environment


def _as_text(value: object) -> object:
    """Every value on every page comes through here, and is then escaped."""
    return value if isinstance(value, Markup) else as_text(value)
