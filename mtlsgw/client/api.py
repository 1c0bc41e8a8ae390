"""A client for the gateway's JSON API, under /api/v1/."""

import json
from typing import Any

import trio

from mtlsgw.client.exchange import read_body
from mtlsgw.client.failures import Failure, unexpected_answer
from mtlsgw.client.http2 import HttpRequest
from mtlsgw.client.pool import ConnectionPool, open_pool
from mtlsgw.client.target import Target

API_ROOT = "/api/v1/"


def request(target: Target, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
    """Run `send_request` on a new connection, from code that is not async."""

    async def once() -> Any:
        async with open_pool(target) as pool:
            return await send_request(pool, method, path, body)

    return trio.run(once)


async def send_request(
    pool: ConnectionPool, method: str, path: str, body: dict[str, Any] | None = None
) -> Any:
    """Send one request, and return the decoded response. Raises Failure, which is a UserError.

    `path` is either complete, as in `/api/v1/whoami`, or just `whoami`. It is not percent-encoded
    here.
    """
    path = path if path.startswith(API_ROOT) else API_ROOT + path.lstrip("/")
    headers = {"accept": "application/json", "content-type": "application/json"}
    content = b"" if body is None else json.dumps(body).encode()
    async with pool.send(HttpRequest(method, path, headers, content)) as stream:
        data = await read_body(stream)
    try:
        answer = json.loads(data or b"null")
    except (ValueError, RecursionError):
        raise unexpected_answer(pool.address, stream.status) from None
    match answer:
        case _ if stream.status < 300:
            return answer
        case {"error": dict(error)}:
            raise Failure.from_error(error)
    raise unexpected_answer(pool.address, stream.status)
