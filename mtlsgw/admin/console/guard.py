"""Guarding the console against cross-site requests.

A browser shows its certificate for any site's page, so a certificate alone proves no intent.
A change must pass two independent checks: the browser says that the request came from the console,
and the form carries a token that only a page of the console could have given it.
"""

import time
from typing import TypeVar

from mtlsgw.admin.request import AdminRequest, as_struct, fields_of
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import BrokenSeal

T = TypeVar("T")

FORM_TYPE = b"application/x-www-form-urlencoded"
FORM_LIMIT = 2**16
TOKEN_SECONDS = 12 * 3600


def require_own_page(request: AdminRequest) -> None:
    """Refuse all from another site but a link to a page. Another port counts as another site."""
    headers = request.exchange.headers
    own = b"https://" + headers.get(b"host", b"")
    foreign = headers.get(b"sec-fetch-site", b"none") not in (b"same-origin", b"none")
    is_link = request.exchange.scope["method"] == "GET" and (
        headers.get(b"sec-fetch-dest") == b"document"
    )
    if headers.get(b"origin", own) != own or (foreign and not is_link):
        message = "Another site sent this request from your browser, so nothing was done."
        raise Refused(Reason.ORIGIN_NOT_ALLOWED, message)


def token_for(request: AdminRequest, action: str) -> str:
    return request.runtime.sealer.seal_text(int(time.time()), _binding(request, action))


async def read_form(request: AdminRequest, kind: type[T]) -> T:
    exchange = request.exchange
    if not exchange.headers.get(b"content-type", b"").lower().startswith(FORM_TYPE):
        raise Refused(Reason.WRONG_CONTENT_TYPE, "The console takes only its own forms.")
    fields = fields_of(await exchange.read_body(FORM_LIMIT))
    if not _is_good(request, fields.pop("token", "")):
        message = "This form is too old, or is not yours, so nothing was done. Open it again."
        raise Refused(Reason.ORIGIN_NOT_ALLOWED, message)
    return as_struct(fields, kind)


def _is_good(request: AdminRequest, token: str) -> bool:
    binding = _binding(request, request.exchange.scope["path"])
    try:
        return bool(time.time() < request.runtime.sealer.open_text(token, binding) + TOKEN_SECONDS)
    except BrokenSeal:
        return False


def _binding(request: AdminRequest, action: str) -> list[str | None]:
    return ["console form", request.caller.key, request.caller.serial, action]
