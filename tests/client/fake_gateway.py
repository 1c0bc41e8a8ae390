"""A fake HTTP/2 gateway that a test controls, for what a real one will not do on demand."""

import json
import queue
import select
import socket
import ssl
import threading
from contextlib import suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from hyperframe.frame import GoAwayFrame

from tests.support.gateway import PATIENCE


class Seen:
    """A request that the server received. Its methods act on its stream."""

    def __init__(self, link, stream_id, headers):
        self.link, self.id, self.headers = link, stream_id, dict(headers)
        self.body = b""
        self.was_reset = False

    @property
    def json(self):
        return json.loads(self.body)

    def respond(self, status, body=b"", *, end=True, **headers):
        fields = [(":status", str(status)), *((k.replace("_", "-"), v) for k, v in headers.items())]
        self.link.do(lambda h2: h2.send_headers(self.id, fields))
        self.write(body, end)

    def write(self, data, end=False):
        self.link.do(lambda h2: h2.send_data(self.id, data, end_stream=end))

    def answer(self, result, **headers):
        body = json.dumps({"jsonrpc": "2.0", "id": self.json["id"], "result": result}, indent=1)
        self.respond(200, body.encode(), content_type="application/json", **headers)

    def stream(self, *messages):
        data = "".join(f"data: {json.dumps(message)}\n\n" for message in messages)
        self.respond(200, data.encode(), end=False, content_type="text/event-stream")

    def reset(self, code=ErrorCodes.REFUSED_STREAM):
        self.link.do(lambda h2: h2.reset_stream(self.id, code))


class Link:
    """The server's side of one connection."""

    def __init__(self, fake_gateway, tls):
        self._fake_gateway, self._tls = fake_gateway, tls
        self._h2 = H2Connection(H2Configuration(client_side=False, header_encoding="ascii"))
        self._actions, self._seen = queue.Queue(), {}
        self.do = self._actions.put
        self.closed = False

    def go_away(self, last_stream_id):
        frame = GoAwayFrame(last_stream_id=last_stream_id).serialize()
        self.do(lambda h2: self._tls.sendall(frame))

    def drop(self):
        self.do(lambda h2: self._tls.shutdown(socket.SHUT_RDWR))

    def run(self):
        self.do(H2Connection.initiate_connection)
        with self._tls, suppress(OSError):
            while True:
                while not self._actions.empty():
                    self._actions.get()(self._h2)
                    self._tls.sendall(self._h2.data_to_send())
                if self._tls.pending() or select.select([self._tls], [], [], 0.005)[0]:
                    if not (data := self._tls.recv(65536)):
                        break
                    self._take(self._h2.receive_data(data))
        self.closed = True

    def _take(self, arrived):
        for event in arrived:
            if isinstance(event, events.RequestReceived):
                self._seen[event.stream_id] = Seen(self, event.stream_id, event.headers)
            elif isinstance(event, events.DataReceived):
                self._seen[event.stream_id].body += event.data
            elif isinstance(event, events.StreamReset):
                self._seen[event.stream_id].was_reset = True
            elif isinstance(event, events.StreamEnded):
                self._fake_gateway.arrive(self._seen[event.stream_id])
        if not self._fake_gateway.mute:
            self._tls.sendall(self._h2.data_to_send())


class ThreadedServer:
    """Runs `_serve` in a thread for each connection."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                tcp, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[tcp], daemon=True).start()


class FakeGateway(ThreadedServer):
    """The fake gateway. A test takes each request with `next`, and answers it."""

    def __init__(self, identity):
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(identity / "cert.pem", identity / "key.pem")
        self.context.load_verify_locations(identity / "ca.pem")
        self.context.verify_mode = ssl.CERT_REQUIRED
        self.context.set_alpn_protocols(["h2"])
        self.requests = queue.Queue()
        self.renewal = None
        self.mute = False
        self.drop_next = 0  # Connections, as a load balancer does while it has no gateway.
        super().__init__()

    def next(self):
        return self.requests.get(timeout=PATIENCE)

    def arrive(self, seen):
        if seen.headers[":path"] == "/api/v1/renewal":
            seen.respond(200, json.dumps({"certificate": self.renewal}).encode())
        else:
            self.requests.put(seen)

    def _serve(self, tcp):
        with tcp, suppress(OSError):
            if self.drop_next:
                self.drop_next -= 1
            else:
                Link(self, self.context.wrap_socket(tcp, server_side=True)).run()
