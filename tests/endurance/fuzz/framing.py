"""However a child's output is cut into reads, the same lines come out; of a long one, its ends.

An input's first byte is the size of a read.
"""

import socket

import trio

from mtlsgw.backends.stdio import EDGE, LineReader
from mtlsgw.shares import Shares

LIMIT = 300
SEEDS = [b"\x00a\n\nb", b"\x40" + b"x" * 300 + b"\n" + bytes(range(11, 250)) * 3 + b"\nlast\n"]
WORDS = [b"\n", b"\r\n", b"y" * EDGE]


def check(data):
    output, lines = data[1:], []
    size = max(int.from_bytes(data[:1]) * 4 + 1, len(output) // 100 + 1)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # One read for each write.
    with ours, theirs:
        for start in range(0, len(output), size):
            theirs.send(output[start : start + size], socket.MSG_DONTWAIT)
        theirs.close()
        share = Shares().of("child")
        reader = LineReader(
            ours.fileno(), LIMIT, lines.append, lambda e, _: lines.append([e]), share
        )
        trio.run(reader.run)
    wanted = filter(None, output.split(b"\n"))
    assert lines == [w if len(w) <= LIMIT else [w[:EDGE] + w[-EDGE:]] for w in wanted]
