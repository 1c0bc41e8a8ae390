"""An RpcClient over a connection that only keeps what is sent."""

from contextlib import nullcontext

from mtlsgw.backends.connection import BackendConnection
from mtlsgw.backends.output import OutputLogger
from mtlsgw.backends.rpc import Permit, RpcClient
from mtlsgw.identity.caller import Caller
from pki.grant import Grant

CALLER = Caller(name="alice", grants=(Grant(),))


class Recording(BackendConnection):
    def __init__(self, secrets=()):
        self.sent, self.secrets = [], frozenset(secrets)

    async def prepare(self): ...

    def overwrite(self, offset, data): ...

    async def is_current(self, config):
        return True

    def open(self, receiver):
        return nullcontext()

    def send(self, message):
        self.sent.append(message)


def rpc_over(connection, offered, on_notification=lambda *_: None, on_closed=lambda why: None):
    output = OutputLogger("backend b")
    rpc = RpcClient("b", connection, offered, 2**20, output, on_notification, on_closed)
    rpc.open()
    return rpc


def forward(rpc, request, params):
    return rpc.forward(Permit(CALLER, request, "b", params), 1)
