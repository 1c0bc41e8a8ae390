"""The kernel interfaces behind the sandbox: Landlock, and a seccomp filter for its gaps.

Landlock limits access to files and TCP ports; see landlock(7). What it covers depends on the
kernel's version of it, the ABI. The seccomp filter refuses the system calls that would get around
it, most of them only on older kernels.

Importing this module is safe on any system.
"""

import errno
import os
import platform
import socket
import stat
import struct
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from mtlsgw.sandbox.confine import call
from mtlsgw.sandbox.process import RLIMIT_LOCKS

# Landlock. The numbers are those of the kernel's headers.

CREATE_RULESET, ADD_RULE = 444, 445  # System calls.
GET_VERSION = 1
RULE_PATH, RULE_PORT = 1, 2

# Access rights and scopes.
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 1 << 1, 1 << 2, 1 << 3
MAKE_CHAR, MAKE_BLOCK = 1 << 6, 1 << 11
REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
CONNECT_TCP = 1 << 1
SCOPE_ABSTRACT_SOCKETS, SCOPE_SIGNALS = 1, 1 << 1

# The first ABI that controls each of these.
REFER_ABI, TRUNCATE_ABI, TCP_ABI, SCOPES_ABI, UNIX_ABI = 2, 3, 4, 6, 9
RIGHTS_BY_ABI = {1: REFER - 1, 2: REFER, 3: TRUNCATE, 5: IOCTL_DEV, UNIX_ABI: RESOLVE_UNIX}

READ = EXECUTE | READ_FILE | READ_DIR
WRITE = sum(RIGHTS_BY_ABI.values()) & ~(MAKE_CHAR | MAKE_BLOCK)
# The rights that a rule can give on something that is not a folder.
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX


@cache
def abi() -> int:
    """The highest Landlock version whose ruleset this kernel accepts; 0 if none.

    That can be lower than the one that it announces, as on RHEL 9.7.
    """
    if sys.platform != "linux":
        return 0
    try:
        announced = call("syscall", CREATE_RULESET, None, 0, GET_VERSION)
    except OSError:
        return 0
    for version in range(announced, 0, -1):
        try:
            os.close(_create_ruleset(version, limit_ports=version >= TCP_ABI))
            return version
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.E2BIG):
                raise
    return 0


def _rights(version: int) -> int:
    return sum(rights for first, rights in RIGHTS_BY_ABI.items() if first <= version)


def _create_ruleset(version: int, limit_ports: bool) -> int:
    scopes = SCOPE_ABSTRACT_SOCKETS | SCOPE_SIGNALS if version >= SCOPES_ABI else 0
    fields = struct.pack("QQQ", _rights(version), CONNECT_TCP if limit_ports else 0, scopes)
    return call("syscall", CREATE_RULESET, fields, len(fields), 0)


class Ruleset:
    """A Landlock ruleset. It denies all file access that the kernel controls, until `allow`.

    TCP connections are limited to `ports`, unless that is None. Where the kernel can, it also
    denies signals to other processes and access to their abstract Unix sockets.
    """

    def __init__(self, ports: Sequence[int] | None) -> None:
        self._handled = _rights(abi())
        self.descriptor = _create_ruleset(abi(), limit_ports=ports is not None)
        for port in ports or ():
            self._add(RULE_PORT, struct.pack("QQ", CONNECT_TCP, port))

    def allow(self, opened: int, rights: int) -> None:
        """Give rights on an open file, or on an open folder and all beneath it."""
        if not stat.S_ISDIR(os.fstat(opened).st_mode):
            rights &= FILE_RIGHTS
        if rights := rights & self._handled:
            self._add(RULE_PATH, struct.pack("=Qi", rights, opened))

    def close(self) -> None:
        os.close(self.descriptor)

    def _add(self, kind: int, rule: bytes) -> None:
        call("syscall", ADD_RULE, self.descriptor, kind, rule, 0)


# The seccomp filter, a program in classic BPF.

# For each machine: how the kernel names it, and its column in NUMBERS.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1), "riscv64": (0xC00000F3, 1)}
# System call numbers: on x86-64, and in the generic table. None if there is no such call.
NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "truncate": (76, 45),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "prlimit64": (302, 261),
    "setrlimit": (160, 164),
    "fallocate": (285, 47),
    "ioctl": (16, 29),
    "io_uring_setup": (425, 425),
    "clone": (56, 220),
    "clone3": (435, 435),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
}
# Those that join a namespace or change mounts.
MOUNTING = {
    "setns": (308, 268),
    "mount": (165, 40),
    "umount2": (166, 39),
    "pivot_root": (155, 41),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "fsconfig": (431, 431),
    "fsmount": (432, 432),
    "fspick": (433, 433),
    "mount_setattr": (442, 442),
    "open_tree_attr": (467, 467),
}
NUMBERS |= MOUNTING
NEW_NAMESPACES, CLONE_NEWTIME = 0x7E020000, 0x80  # The last is part of a signal's number in clone.
LOAD, AND, JUMP_EQUAL, JUMP_AT_LEAST, RETURN = 0x20, 0x54, 0x15, 0x35, 0x06  # Opcodes.
ALLOW, FAIL = 0x7FFF0000, 0x00050000
NUMBER_AT, MACHINE_AT, ARGUMENTS_AT = 0, 4, 16  # Offsets in struct seccomp_data.
X32_CALLS = 0x40000000
O_TRUNC, O_ACCMODE, MSG_FASTOPEN = 0o1000, 3, 0x20000000
AF_VSOCK, AF_SMC, IPPROTO_SMC, IPPROTO_MPTCP = 40, 43, 256, 262
FALLOC_FL_PUNCH_HOLE = 2
# FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE, which do what fallocate does.
ALLOCATING_IOCTLS = (0x40305828, 0x4030582A, 0x40305839)


class ArgTest(NamedTuple):
    """A test of 32 bits of a system call's arguments. Argument N is positions 2N and 2N + 1."""

    position: int
    value: int
    mask: int = 0xFFFFFFFF
    equal: bool = True


class Denial(NamedTuple):
    """Makes a system call fail with `error` when all the tests in `when` hold."""

    syscall: str
    when: tuple[ArgTest, ...] = ()
    error: int = errno.EACCES


def supported() -> bool:
    """Whether the filter can be built for this processor."""
    return platform.machine() in MACHINES and sys.maxsize > 2**32


def denials(*, ports: bool, unix_sockets: bool, landlock: bool = True) -> Iterator[Denial]:
    """Yield what the filter must refuse on this kernel.

    `ports` says whether TCP ports are limited, and `unix_sockets` whether all of those are allowed.
    """
    # Lowering another process's limits could starve or end the gateway.
    for half in (4, 5):
        yield Denial("prlimit64", (ArgTest(0, 0, equal=False), ArgTest(half, 0, equal=False)))
    yield from _hidden_usage()
    yield from _namespaces()
    # It leads to a virtual machine's host, past any network namespace or port rule.
    yield Denial("socket", (ArgTest(0, AF_VSOCK),), errno.EAFNOSUPPORT)
    if not landlock:  # It would keep the child from taking over its namespace's init.
        yield from (Denial(name, error=errno.EPERM) for name in ("ptrace", "process_vm_writev"))
    # Operations through io_uring bypass this filter. On ENOSYS, programs do without it.
    yield Denial("io_uring_setup", error=errno.ENOSYS)
    if landlock and abi() < TRUNCATE_ABI:
        yield from _truncation()
    if abi() < UNIX_ABI and not unix_sockets:
        unix = ArgTest(0, socket.AF_UNIX)
        yield Denial("socket", (unix,))
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # Such a pair can send to any address.
            yield Denial("socketpair", (unix, ArgTest(2, kind, mask=0xF)))
    if ports:
        yield from _tcp_by_other_means()


def _namespaces() -> Iterator[Denial]:
    """Refuse new namespaces and mounts, which open much of the kernel to a child."""
    yield Denial("clone3", error=errno.ENOSYS)  # A filter cannot read its flags.
    for syscall, mask in (("clone", NEW_NAMESPACES), ("unshare", NEW_NAMESPACES | CLONE_NEWTIME)):
        yield Denial(syscall, (ArgTest(0, 0, mask, equal=False),), errno.EPERM)
    yield from (Denial(syscall, error=errno.EPERM) for syscall in MOUNTING)


def _hidden_usage() -> Iterator[Denial]:
    """Refuse what would get around `usage`: changing a child's mark, and taking a disk at once.

    Some file systems cannot allocate without writing, so programs do without it.
    """
    yield Denial("setrlimit", (ArgTest(0, RLIMIT_LOCKS),))
    for half in (4, 5):
        yield Denial("prlimit64", (ArgTest(2, RLIMIT_LOCKS), ArgTest(half, 0, equal=False)))
    yield Denial("fallocate", (ArgTest(2, 0, mask=FALLOC_FL_PUNCH_HOLE),), errno.EOPNOTSUPP)
    for request in ALLOCATING_IOCTLS:
        yield Denial("ioctl", (ArgTest(2, request),), errno.EOPNOTSUPP)


def _truncation() -> Iterator[Denial]:
    """Refuse the ways to truncate a file without opening it for writing."""
    yield Denial("truncate")
    yield Denial("openat2", error=errno.ENOSYS)  # A filter cannot read its flags.
    for syscall, flags in (("open", 2), ("openat", 4)):
        for mode in (0, O_ACCMODE):  # The two access modes that do not write.
            yield Denial(syscall, (ArgTest(flags, O_TRUNC | mode, mask=O_TRUNC | O_ACCMODE),))


def _tcp_by_other_means() -> Iterator[Denial]:
    """Refuse the ways to connect that Landlock's port rules miss: SMC, MPTCP and Fast Open."""
    yield Denial("socket", (ArgTest(0, AF_SMC),), errno.EAFNOSUPPORT)
    for protocol in (IPPROTO_SMC, IPPROTO_MPTCP):
        yield Denial("socket", (ArgTest(4, protocol),), errno.EPROTONOSUPPORT)
    for syscall, flags in (("sendto", 6), ("sendmsg", 4), ("sendmmsg", 6)):
        yield Denial(syscall, (ArgTest(flags, MSG_FASTOPEN, mask=MSG_FASTOPEN),), errno.EOPNOTSUPP)


def compile_filter(rules: Iterator[Denial]) -> bytes:
    """Build the BPF program. It refuses other ABIs' calls and these, and allows the rest."""
    machine, column = MACHINES[platform.machine()]
    foreign = _step(RETURN, FAIL | errno.ENOSYS)  # Other calling conventions have other numbers.
    steps = [_step(LOAD, MACHINE_AT), _step(JUMP_EQUAL, machine, 1, 0), foreign]
    steps += [_step(LOAD, NUMBER_AT), _step(JUMP_AT_LEAST, X32_CALLS, 0, 1), foreign]
    for rule in rules:
        if (number := NUMBERS[rule.syscall][column]) is not None:
            steps += _block(number, rule)
    return b"".join([*steps, _step(RETURN, ALLOW)])


def _block(number: int, rule: Denial) -> list[bytes]:
    """Compile one denial. It is built backwards, so each test knows how far to jump to skip it."""
    steps = [_step(RETURN, FAIL | rule.error)]
    for test in reversed(rule.when):
        jumps = (0, len(steps)) if test.equal else (len(steps), 0)
        load = _step(LOAD, ARGUMENTS_AT + 4 * test.position)
        steps = [load, _step(AND, test.mask), _step(JUMP_EQUAL, test.value, *jumps), *steps]
    return [_step(LOAD, NUMBER_AT), _step(JUMP_EQUAL, number, 0, len(steps)), *steps]


def _step(code: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, operand)
