"""The first program that every child runs: it confines itself, then executes the backend.

It is run by path with `python -I -S` and an empty environment. So it can import only the standard
library, and nothing that is meant for the backend, such as LD_PRELOAD, acts before the sandbox.

It reads a `process.SpawnSpec` from a socket. On failure it writes the error back. On success, exec
closes the socket with nothing written.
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
# CAP_NET_BIND_SERVICE, CAP_NET_ADMIN and CAP_SYS_ADMIN.
CAPS_FOR_NAMESPACES = 1 << 10 | 1 << 12 | 1 << 21
LANDLOCK_RESTRICT_SELF = 446
CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
AF_INET, SOCK_DGRAM, SIOCSIFFLAGS, IFF_UP = 2, 2, 0x8914, 1

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    """Call a libc function, and raise OSError if it fails."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def load(path: str) -> Any:
    """The function `run` of a script."""
    names: dict[str, Any] = {}
    with open(path, "rb") as file:
        exec(file.read(), names)
    return names["run"]


def capabilities() -> int:
    """The first 32 of this process's effective capabilities."""
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    held = ctypes.create_string_buffer(24)
    call("capget", header, held)
    return int(struct.unpack_from("I", held)[0])


def enter_user_namespace() -> None:
    """Gain the capabilities to make other namespaces, and keep the same user and group.

    Root needs none, and in one it would lose its access to other users' files.
    """
    user, group = os.geteuid(), os.getegid()
    if user != 0 or ~capabilities() & CAPS_FOR_NAMESPACES:
        call("unshare", CLONE_NEWUSER)
        write("/proc/self/setgroups", "deny")
        write("/proc/self/uid_map", f"{user} {user} 1")
        write("/proc/self/gid_map", f"{group} {group} 1")


def enter_network_namespace(script: str | None, arguments: dict[str, Any], channel: int) -> None:
    call("unshare", CLONE_NEWNET)
    control = call("socket", AF_INET, SOCK_DGRAM, 0)
    call("ioctl", control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.close(control)
    if script:
        load(script)(channel, **arguments)
        os.close(channel)


def set_limits(limits: dict[int, int]) -> None:
    for limit, wanted in limits.items():
        hard = resource.getrlimit(limit)[1]
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(limit, (value, value))


def drop_capabilities() -> None:
    """Drop all capabilities, since they can bypass Landlock.

    Root keeps CAP_DAC_OVERRIDE, which bypasses file modes but not Landlock.
    """
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    kept = capabilities() & CAP_DAC_OVERRIDE if os.geteuid() == 0 else 0
    if capabilities():  # A systemd unit that leaves none may forbid this call.
        call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def confine(ruleset: int, program: bytes) -> None:
    """Apply a Landlock ruleset and a seccomp program to this process, for good."""
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    drop_capabilities()
    call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    if program:
        code = ctypes.create_string_buffer(program)
        header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
        call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0)


def exec_backend(spec: dict[str, Any]) -> str:
    """Set up this process and execute the backend. Returns only on failure, with the error."""
    # Python ignores these signals, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # A limit that descendants inherit, by which `process.kill_marked` finds them.
        limit, mark = spec["mark"]
        if sys.platform == "linux" and resource.getrlimit(limit)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(limit, (mark, mark))
        step = "join its cgroup"
        if spec["cgroup"]:
            write(spec["cgroup"] + "/cgroup.procs", "0")
        step = "make a user namespace"
        if spec["user_namespace"] or spec["network"]:
            enter_user_namespace()
        step = "set up its network"
        if spec["network"]:
            enter_network_namespace(*spec["network"])
        step = "set its limits"
        set_limits(spec["limits"])
        step = "prepare its package"
        setup = spec["setup"] and load(spec["setup"][0])  # Now, since the sandbox may hide it.
        step = f"enter the folder {spec['cwd']}"
        os.chdir(spec["cwd"])
        if spec["ruleset"] is not None:
            step = "set up the sandbox"
            confine(spec["ruleset"], spec["filter"])
        if spec["setup"]:
            step = "copy its package into its home"
            setup(**spec["setup"][1])
        if not spec["command"]:
            os._exit(0)
        step = f"run {spec['command'][0]}"
        os.execve(spec["command"][0], spec["command"], spec["env"])
    except OSError as error:
        return f"cannot {step}: {error.strerror}"


def main(channel: int) -> None:
    os.set_inheritable(channel, False)
    os.set_blocking(channel, True)  # A busy gateway may not have sent the spec yet.
    with open(channel, "rb", closefd=False) as stream:
        spec = stream.read()
    if spec:  # Otherwise the gateway died first.
        os.write(channel, os.fsencode(exec_backend(marshal.loads(spec))))
    os._exit(127)


if __name__ == "__main__":
    main(int(sys.argv[1]))
