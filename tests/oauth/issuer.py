"""An authorization server's discovery and keys, on loopback, and a gateway that trusts it."""

import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import httpx2
from joserfc import jwk, jws

from tests.support.gateway import MODERN, PATIENCE, Client, free_port

DELEGATED = "https://gateway.test/mcp"
EVERYTHING = {"all": {"tools": ["*/*"], "resources": ["*"], "prompts": ["*"]}}


class MockIssuer:
    def __init__(self, path="", metadata="/.well-known/oauth-authorization-server", tls=None):
        self.asked, self.documents, self.keys = [], {}, []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        origin = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.url = origin + path
        self.metadata = {"issuer": self.url, "jwks_uri": f"{origin}/keys"}
        self.documents[metadata] = self.metadata
        self.publish(new_key())
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _handler(self):
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                issuer.asked.append(self.path)
                body = json.dumps(issuer.documents.get(self.path)).encode()
                self.send_response(200 if self.path in issuer.documents else 404)
                self.send_header("content-length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        return Handler

    def publish(self, *keys):
        self.keys = list(keys)
        self.documents["/keys"] = {"keys": [key.as_dict(private=False) for key in keys]}

    def sign(self, aud, sub="alice", *, key=None, header=None, lifetime=600, **claims):
        """A claim or header that is None is left out."""
        key, now = key or self.keys[0], int(time.time())
        header = {"alg": "ES256", "typ": "at+jwt", "kid": key.kid} | (header or {})
        usual = {"iss": self.url, "aud": aud, "sub": sub, "scope": "all", "client_id": "app"}
        claims = usual | {"iat": now, "exp": now + lifetime, "jti": uuid4().hex} | claims
        header, claims = ({k: v for k, v in d.items() if v is not None} for d in (header, claims))
        registry = jws.JWSRegistry(algorithms=[header["alg"]], strict_check_header=False)
        return jws.serialize_compact(header, json.dumps(claims), key, registry=registry)

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def new_key(kind="EC", size="P-256"):
    return jwk.generate_key(kind, size, auto_kid=True)


class TokenClient(Client):
    """With no certificate."""

    def __init__(self, url, ca, version, http2):
        self._place = url, ca, version, True
        # It wants a folder; none of it is used.
        super().__init__(url, ca.parent, version, {}, http2)
        self.http.close()
        verify = ssl.create_default_context(cafile=ca)
        self.http = httpx2.Client(base_url=url, verify=verify, http2=http2, timeout=PATIENCE)

    def duplicate(self):
        other = TokenClient(*self._place)
        other.headers, other.ids = self.headers, self.ids
        return other


class Site:
    def __init__(self, gateway, issuer):
        self.gateway, self.issuer, self.port = gateway, issuer, free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.resource = f"{self.url}/mcp"
        self.ca = gateway.site / "server" / "ca.pem"

    def oauth(self, **changes):
        places = {"listen": f"127.0.0.1:{self.port}", "resource": self.resource}
        usual = {"issuer": self.issuer.url, "delegate_resource": DELEGATED, "scopes": EVERYTHING}
        return {k: v for k, v in (usual | places | changes).items() if v is not None}

    def start(self, backends=None, limits=None, **oauth):
        backends = backends or {"b": self.gateway.backend()}
        self.gateway.start(backends=backends, limits=limits or {}, oauth=self.oauth(**oauth))
        return self

    def token(self, sub="alice", **options):
        return self.issuer.sign(options.pop("aud", self.resource), sub, **options)

    def delegated(self, sub="alice", **options):
        return self.issuer.sign(DELEGATED, sub, **options)

    def client(self, token=None, version=MODERN, http2=True):
        """On the token port."""
        return self._ready(TokenClient(self.url, self.ca, version, http2), token)

    def delegate(self, name="bot", attributes=None, **granted):
        granted = granted or {"tools": ["*/*"]}
        attributes = {"delegate": "true", **(attributes or {})}
        return self.gateway.issue(name, attributes=attributes, **granted)

    def through(self, identity, token=None, version=MODERN):
        """On the mutual-TLS port."""
        return self._ready(Client(self.gateway.url, identity, version, {}, True), token)

    def _ready(self, client, token):
        self.gateway.cleanup.callback(client.http.close)
        if token:
            present(client, token)
        if client.version != MODERN:
            client.initialize()
        return client


def present(client, token):
    client.headers["authorization"] = f"Bearer {token}"
    return client
