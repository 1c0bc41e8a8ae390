"""The daemon's own HTTP requests. The client library is imported only when one is made."""

import importlib
import ssl
from contextlib import aclosing
from io import BytesIO
from typing import TYPE_CHECKING

import trio

from mtlsgw.settings.oauth import is_loopback

if TYPE_CHECKING:
    import httpx2


def client_for(url: str, verify: ssl.SSLContext | bool = True) -> "httpx2.AsyncClient":
    """Make a client for this URL, with no redirects and no timeout. Raises OSError.

    This is slow, so call it in a thread.
    """
    import httpx2

    # A client with its own transport uses no proxy. Plain HTTP is safe only while it stays on
    # loopback, so it must not go through one.
    direct = httpx2.AsyncHTTPTransport(verify=verify) if is_loopback(url) else None
    try:
        return httpx2.AsyncClient(timeout=None, verify=verify, transport=direct)
    except (ImportError, ValueError, httpx2.InvalidURL):  # Their text may hold a password.
        raise OSError(
            "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY cannot be used;"
            " give it as http://HOST:PORT, and check NO_PROXY"
        ) from None


async def download(
    url: str,
    max_bytes: int,
    seconds: float,
    *,
    etag: bytes | None = None,
    verify: ssl.SSLContext | bool = True,
) -> tuple[BytesIO, bytes | None] | None:
    """Return the content and its ETag, or None if it still has `etag`.

    It follows no redirect. Any failure raises OSError.
    """
    await trio.to_thread.run_sync(importlib.import_module, "httpx2")
    import httpx2

    # Uncompressed, so that the cap on what arrives is a cap on memory too.
    headers = {b"accept-encoding": b"identity"} | ({b"if-none-match": etag} if etag else {})
    try:
        with trio.fail_after(seconds):
            client = await trio.to_thread.run_sync(client_for, url, verify)
            async with client, client.stream("GET", url, headers=headers) as response:
                if response.status_code == 304 and etag:
                    return None
                if response.status_code != 200:
                    raise OSError(f"the server answered with status {response.status_code}")
                body = BytesIO()
                async with aclosing(response.aiter_raw()) as chunks:
                    async for chunk in chunks:
                        body.write(chunk)
                        if body.tell() > max_bytes:
                            raise OSError(f"it is over {max_bytes >> 20} MiB")
                return body, {k.lower(): v for k, v in response.headers.raw}.get(b"etag")
    except trio.TooSlowError:
        raise OSError(f"it did not arrive within {seconds:g} seconds") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise OSError(str(error) or type(error).__name__) from None
