"""The first program that every child runs: it confines itself, then becomes the backend.

It is run by path with `python -I -S` and an empty environment, so it can import only the standard
library, and nothing that is meant for the backend (LD_PRELOAD, say) acts before the sandbox does.
Its orders come over a socket. That closes on exec; before, it can carry back what went wrong.
"""

import ctypes
import marshal
import os
import resource
import signal
import struct
import sys
from typing import Any

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38
SECCOMP_MODE_FILTER = 2
CAPABILITY_VERSION_3 = 0x20080522
CAP_DAC_OVERRIDE = 1 << 1
LANDLOCK_RESTRICT_SELF = 446

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def drop_capabilities() -> None:
    """Root's powers reach around Landlock. Only passing file modes stays, which does not."""
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    held = ctypes.create_string_buffer(24)
    call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & CAP_DAC_OVERRIDE if os.geteuid() == 0 else 0
    if any(held.raw):  # The shipped unit leaves none, and forbids the call.
        call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def confine(ruleset: int, program: bytes) -> None:
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    drop_capabilities()
    call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    if program:
        code = ctypes.create_string_buffer(program)
        header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
        call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0)


def become(orders: dict[str, Any]) -> str:
    """Returns only on failure, with its cause."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these; programs expect not.
        signal.signal(number, signal.SIG_DFL)
    try:
        limit, mark = orders["mark"]
        if sys.platform == "linux" and resource.getrlimit(limit)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(limit, (mark, mark))
        step = f"enter the folder {orders['cwd']}"
        os.chdir(orders["cwd"])
        if orders["ruleset"] is not None:
            step = "set up the sandbox"
            confine(orders["ruleset"], orders["filter"])
        step = f"run {orders['command'][0]}"
        os.execve(orders["command"][0], orders["command"], orders["env"])
    except OSError as error:
        return f"cannot {step}: {error.strerror}"


def main(channel: int) -> None:
    os.set_inheritable(channel, False)
    os.set_blocking(channel, True)  # A busy gateway may not have sent its orders yet.
    with open(channel, "rb", closefd=False) as stream:
        orders = stream.read()
    if orders:  # Otherwise the gateway died first.
        os.write(channel, os.fsencode(become(marshal.loads(orders))))
    os._exit(127)


if __name__ == "__main__":
    main(int(sys.argv[1]))
