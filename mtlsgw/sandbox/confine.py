"""The first program that every child runs: it confines itself, then executes the backend.

It is run by path with `python -I -S` and an empty environment. So it can import only the standard
library, and nothing that is meant for the backend, such as LD_PRELOAD, acts before the sandbox.

It reads a `process.SpawnSpec` from a socket. On failure it writes the error back. On success, exec
closes the socket with nothing written.

A process cannot enter a PID namespace, only start others in it. For one, this program starts two
processes as children of the gateway, and ends. The first is the namespace's init: a `cat` that
reads from the gateway, so that the kernel kills the whole namespace if the gateway dies. The second
is the backend. It is not process 1, so signals act on it as usual.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import resource
import stat
import struct
import sys

TYPE_CHECKING = False  # Importing `typing` or `signal` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38
SECCOMP_MODE_FILTER = 2
CAPABILITY_VERSION_3 = 0x20080522
CAP_DAC_OVERRIDE = 1 << 1
# CAP_NET_BIND_SERVICE, CAP_NET_ADMIN, CAP_NET_RAW and CAP_SYS_ADMIN.
CAPS_FOR_NAMESPACES = 1 << 10 | 1 << 12 | 1 << 13 | 1 << 21
SIGPIPE, SIGCHLD, SIGXFSZ, SIG_DFL, SIG_IGN = 13, 17, 25, 0, 1
CLONE_PARENT, CLONE_NEWNS, CLONE_NEWIPC = 0x8000, 0x20000, 0x8000000
CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET = 0x10000000, 0x20000000, 0x40000000
AF_INET, SOCK_DGRAM, SIOCSIFFLAGS, IFF_UP = 2, 2, 0x8914, 1

# System calls.
OPEN_TREE, MOVE_MOUNT, FSOPEN, FSCONFIG, FSMOUNT, MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 445, 446
CLONE, PIVOT_ROOT = (56, 155) if os.uname().machine == "x86_64" else (220, 41)
# Their flags.
O_PATH, AT_FDCWD, AT_EMPTY_PATH, AT_RECURSIVE = 0o10000000, -100, 0x1000, 0x8000
OPEN_TREE_CLONE, FROM_DESCRIPTOR, TO_DESCRIPTOR, FSCONFIG_CREATE = 1, 0x4, 0x40, 6
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
MS_REC, MS_PRIVATE, MNT_DETACH = 0x4000, 0x40000, 2
RULE_PATH = 1

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    """Call a libc function, and raise OSError if it fails."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def write(path: str, content: bytes) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(content)


def try_write(path: str, number: int) -> None:
    """Change a setting that not every kernel has, and that no guarantee rests on."""
    try:
        write(path, b"%d" % number)
    except OSError:
        return


def load(path: str) -> Any:
    """The function `run` of a script."""
    names: dict[str, Any] = {}
    with open(path, "rb") as file:
        exec(file.read(), names)
    return names["run"]


# User and network.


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
        write("/proc/self/setgroups", b"deny")
        write("/proc/self/uid_map", b"%d %d 1" % (user, user))
        write("/proc/self/gid_map", b"%d %d 1" % (group, group))


def enter_network_namespace(script: str | None, arguments: dict[str, Any], channel: int) -> None:
    call("unshare", CLONE_NEWNET)
    control = call("socket", AF_INET, SOCK_DGRAM, 0)
    call("ioctl", control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.close(control)
    if script:
        load(script)(channel, **arguments)
        os.close(channel)


# Files. The new root is the working folder until `enter_root`.


def build_root(root: dict[str, Any]) -> None:
    """Make a `process.Root` in a mount namespace of our own."""
    call("unshare", CLONE_NEWNS | CLONE_NEWIPC)
    call("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)
    context = call("syscall", FSOPEN, b"tmpfs", 0)
    call("syscall", FSCONFIG, context, FSCONFIG_CREATE, None, None, 0)
    top = call("syscall", FSMOUNT, context, 0, NO_SUID | NO_DEVICES)
    # It covers the old root, but absolute paths still start beneath it.
    call("syscall", MOVE_MOUNT, top, b"", AT_FDCWD, b"/", FROM_DESCRIPTOR)
    os.fchdir(top)
    os.chmod(".", 0o755)
    for folder in root["folders"]:
        os.mkdir("." + folder)
    for path in root["files"]:
        write("." + path, b"")
    for path, target in root["links"].items():  # Last, so that none of the above follows one.
        os.symlink(target, "." + path)
    bare = call("syscall", OPEN_TREE, top, b"", OPEN_TREE_CLONE | AT_EMPTY_PATH)  # Stays writable.
    restrict_mount(top, READ_ONLY)
    for source, target, inode, writable in root["binds"]:
        if not bind(source, target, inode, writable) and target in root["files"]:
            os.unlink("." + target, dir_fd=bare)  # Or the child would take the file to be empty.
    for opened in (bare, top, context):
        os.close(opened)


def bind(source: str, target: str, inode: tuple[int, int], writable: bool) -> bool:
    """Show a file or folder in the new root, unless it has gone or been replaced meanwhile."""
    opened = []
    try:
        for path in (source, "." + target):
            opened.append(os.open(path, O_PATH | os.O_NOFOLLOW))
        found, covered = map(os.fstat, opened)
        # A target is our own placeholder, or else the source itself, seen through an earlier bind.
        in_place = covered.st_dev == os.stat(".").st_dev or os.path.samestat(found, covered)
        if (found.st_dev, found.st_ino) == inode and in_place and not stat.S_ISLNK(found.st_mode):
            whole = OPEN_TREE_CLONE | AT_EMPTY_PATH | AT_RECURSIVE
            opened.append(tree := call("syscall", OPEN_TREE, opened[0], b"", whole))
            restrict_mount(tree, NO_SUID if writable else NO_SUID | READ_ONLY)
            call("syscall", MOVE_MOUNT, tree, b"", opened[1], b"", FROM_DESCRIPTOR | TO_DESCRIPTOR)
            return True
        return False
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise OSError(error.errno, f"{source}: {error.strerror}") from None
    finally:
        for each in opened:
            os.close(each)


def restrict_mount(mount: int, flags: int) -> None:
    change = struct.pack("4Q", flags, 0, 0, 0)
    call("syscall", MOUNT_SETATTR, mount, b"", AT_EMPTY_PATH | AT_RECURSIVE, change, len(change))


def enter_root() -> None:
    """Make the new root that of every process in this mount namespace, and drop the old one."""
    call("syscall", PIVOT_ROOT, b".", b".")
    call("umount2", b".", MNT_DETACH)


# Processes.


def start_sibling() -> int:
    """Like fork, but the new process is a child of the gateway."""
    return call("syscall", CLONE, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0)


def enter_pid_namespace(init: str, lifeline: int, program: bytes) -> None:
    """Returns in a new process. The gateway reads the init's id, then that one's, at `lifeline`."""
    call("unshare", CLONE_NEWPID)
    os.set_inheritable(lifeline, False)
    starter, (errors, init_end) = os.getpid(), os.pipe()
    if not (pid := start_sibling()):
        try:
            become_init(init, lifeline, program, starter)
        except OSError as error:
            os.write(init_end, b"%d" % (error.errno or 0))
        finally:
            os._exit(127)
    os.write(lifeline, b"%d " % pid)
    os.close(init_end)
    if number := os.read(errors, 16):
        raise OSError(int(number), os.strerror(int(number)))
    if pid := start_sibling():
        os.write(lifeline, b"%d " % pid)
        os._exit(0)
    os.setsid()


def become_init(init: str, lifeline: int, program: bytes, starter: int) -> None:
    call("mount", b"proc", b"proc", b"proc", NO_SUID | NO_DEVICES | NO_EXEC, None)
    # The backend gets an id that no other backend has, since programs name their locks by it.
    try_write("proc/sys/kernel/ns_last_pid", starter - 1)
    restrict_mount(os.open("proc", O_PATH), READ_ONLY)
    null = os.open(os.devnull, os.O_WRONLY)
    for stream, opened in enumerate((lifeline, null, null)):
        os.dup2(opened, stream)
    enter_root()
    libc.signal(SIGCHLD, ctypes.c_void_p(SIG_IGN))  # The kernel then reaps orphans for us.
    confine(None, program)
    os.execve(init, ["cat"], {})


def set_limits(limits: dict[int, int], mark: tuple[int, int]) -> None:
    for limit, wanted in limits.items():
        hard = resource.getrlimit(limit)[1]
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(limit, (value, value))
    # A limit that descendants inherit, by which `process.kill_marked` finds them.
    limit, value = mark
    if sys.platform == "linux" and resource.getrlimit(limit)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(limit, (value, value))


# Landlock and seccomp.


def allow(ruleset: int, path: str, rights: int) -> None:
    """Add a rule for a path that exists only in the new root."""
    opened = os.open(path, O_PATH)
    call("syscall", LANDLOCK_ADD_RULE, ruleset, RULE_PATH, struct.pack("=Qi", rights, opened), 0)
    os.close(opened)


def drop_capabilities() -> None:
    """Drop all capabilities, since they can bypass Landlock.

    Root keeps CAP_DAC_OVERRIDE, which bypasses file modes but not Landlock.
    """
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    kept = capabilities() & CAP_DAC_OVERRIDE if os.geteuid() == 0 else 0
    if capabilities():  # A systemd unit that leaves none may forbid this call.
        call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def confine(ruleset: int | None, program: bytes) -> None:
    """Apply a Landlock ruleset and a seccomp program to this process, for good."""
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    drop_capabilities()
    if ruleset is not None:
        call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
    if program:
        code = ctypes.create_string_buffer(program)
        header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
        call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0)


def prepare(spec: dict[str, Any]) -> Iterator[str]:
    """Set up this process and execute the backend. Yields each step's name before taking it."""
    root, ruleset = spec["root"], spec["ruleset"]
    if spec["cgroup"]:
        yield "join its cgroup"
        write(spec["cgroup"] + "/cgroup.procs", b"0")
    yield "prepare its package"
    setup = spec["setup"] and load(spec["setup"][0])  # Now, since the sandbox may hide it.
    yield from enter_namespaces(spec)
    yield "set its limits"
    set_limits(spec["limits"], spec["mark"])
    yield f"enter the folder {spec['cwd']}"
    os.chdir(spec["cwd"])
    yield "set up the sandbox"
    if root and ruleset is not None:
        for path, rights in root["rules"].items():
            allow(ruleset, path, rights)
    if root or ruleset is not None:
        confine(ruleset, spec["filter"])
    if setup:
        yield "copy its package into its home"
        setup(**spec["setup"][1])
    if not spec["command"]:
        os._exit(0)
    yield f"run {spec['command'][0]}"
    os.execve(spec["command"][0], spec["command"], spec["env"])


def enter_namespaces(spec: dict[str, Any]) -> Iterator[str]:
    root = spec["root"]
    if spec["user_namespace"] or spec["network"] or root:
        yield "make a user namespace"
        enter_user_namespace()
    if spec["network"]:
        yield "set up its network"
        enter_network_namespace(*spec["network"])
    if root:
        yield "make its root folder"
        build_root(root)
        if root["init"]:
            yield "make a PID namespace with its own /proc"
            enter_pid_namespace(root["init"], spec["lifeline"], spec["filter"])
        else:
            enter_root()


def exec_backend(spec: dict[str, Any]) -> str:
    """Returns only on failure, with the error."""
    # Python ignores these signals, and exec would pass that on.
    for number in (SIGPIPE, SIGXFSZ):
        libc.signal(number, ctypes.c_void_p(SIG_DFL))
    try_write("/proc/self/oom_score_adj", 500)  # If memory runs out, the gateway is killed last.
    if spec["ruleset"] is not None:
        os.set_inheritable(spec["ruleset"], False)
    steps = ["start"]
    try:
        steps.extend(prepare(spec))
    except OSError as error:
        return f"cannot {steps[-1]}: {error.strerror}"
    raise AssertionError("exec has returned")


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
