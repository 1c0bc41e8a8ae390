"""What every command does before it writes to the state folder."""

import fcntl
import os
import pwd
import signal
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

from mtlsgw.audit.appender import log_files
from mtlsgw.audit.format import Segment, audit_folder, key_path, read_checkpoint, read_private_key
from mtlsgw.sandbox.homes import remove_tree
from mtlsgw.secrets.storage import RESTORING
from mtlsgw.settings.model import Config
from mtlsgw.store.commits import CommitCounter
from mtlsgw.store.keys import Keys
from mtlsgw.store.sqlite import MIGRATIONS
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.files import opened

T = TypeVar("T")
STOP_SECONDS = 2
STORE = "store.db"
SWAP = "swap.json"  # In RESTORING, once the restore is committed.
SERVICE_STATE = Path("/var/lib/mtlsgw")
SERVICE_CREDENTIALS = Path("/run/credentials/mtlsgw.service")


def enter_state(config: Config) -> None:
    """Become the state's owner, and make sure that this version can read all of it."""
    state_dir = config.settings.state_dir
    if state_dir.is_relative_to(SERVICE_STATE) and os.path.isdir(SERVICE_CREDENTIALS):
        os.environ.setdefault("CREDENTIALS_DIRECTORY", str(SERVICE_CREDENTIALS))
    if state_dir.exists():
        become_owner(config)
        require_known_formats(state_dir)
        if (state_dir / RESTORING).exists():
            with suppress(UserError), only_restore(state_dir):
                pass  # That has removed it, unless it is running or must be finished.


@contextmanager
def only_restore(state_dir: Path) -> Iterator[None]:
    """Hold the lock for restoring, and remove what a restore left that was never committed."""
    with opened(state_dir) as folder:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another restore is running in {state_dir}; wait for it") from None
        if (work := state_dir / RESTORING).exists() and not (work / SWAP).exists():
            remove_tree(work)
        yield


def store_has_gone_back(state_dir: Path) -> bool:
    """Whether a single gateway's store is older than the audit log beside it."""
    if not (state_dir / STORE).exists():
        return False
    counter = CommitCounter(state_dir)
    with closing(Store.open(state_dir)) as store:
        return store.transact_here(counter.has_gone_back)


def require_known_formats(state_dir: Path) -> None:
    _require_known_store(state_dir / STORE)
    _require_known_keys(state_dir)
    _require_known_log(audit_folder(state_dir))


def as_owner(config: Config, work: Callable[[], T]) -> T:
    """Do `work` in a fork, so that root can then write the result where only root may."""
    import multiprocessing

    def report() -> None:
        try:
            enter_state(config)
            sender.send((work(), None))
        except (UserError, OSError) as error:
            sender.send((None, str(error)))
        except KeyboardInterrupt:
            pass  # The parent gets the interrupt too.

    receiver, sender = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork").Process(target=report)
    with receiver:
        with sender:
            fork.start()
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            result, failure = receiver.recv()
        except KeyboardInterrupt:
            fork.join(STOP_SECONDS)  # From a terminal, it has the signal too.
            if fork.pid and fork.is_alive():
                os.kill(fork.pid, signal.SIGINT)
            raise
        except EOFError:
            raise UserError("the process that did the work was killed; try again") from None
        finally:
            signal.signal(signal.SIGTERM, previous)
            fork.join()
    if failure is not None:
        raise UserError(failure)
    return cast(T, result)


def become_owner(config: Config) -> None:
    """Drop root. It would leave files that the gateway cannot open, and run backends as root."""
    state_dir = config.settings.state_dir
    state = state_dir.stat()
    if os.geteuid() == 0 and state.st_uid != 0:
        try:
            user = pwd.getpwuid(state.st_uid)
        except KeyError:
            os.setgroups([])
            os.setgid(state.st_gid)
        else:
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
        os.setuid(state.st_uid)
        for needed in (config.path, Path(__file__), Path(os.__file__)):
            if not os.access(needed, os.R_OK):
                who = f"user {state.st_uid}, who owns {state_dir},"
                raise UserError(f"{who} cannot read {needed}; let it, since this runs as that user")
    if not os.access(state_dir, os.R_OK | os.W_OK):
        raise UserError(
            f"cannot write to {state_dir}; run this as its owner or as root. Under the shipped"
            f" unit, set `state_dir: {SERVICE_STATE}`"
        )


def _require_known_store(path: Path) -> None:
    if not path.exists():
        return
    # An ordinary connection would write, if only to fold in the log that a crash left.
    has_log = all(Path(f"{path}-{part}").exists() for part in ("wal", "shm"))
    query = "mode=ro&readonly_shm=1" if has_log else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{query}", uri=True)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
    except sqlite3.Error:
        return  # Opening it for writing recovers it, or says what is wrong.
    if version > len(MIGRATIONS):
        raise UserError(f"{path} was written by a newer mtlsgw; upgrade, or restore a backup")


def _require_known_keys(state_dir: Path) -> None:
    if (state_dir / "keys" / "master.key").exists():
        Keys.load(state_dir)
    if key_path(state_dir).exists():
        read_private_key(key_path(state_dir))


def _require_known_log(folder: Path) -> None:
    for newest in log_files(folder)[-1:] if folder.exists() else ():
        with Segment(newest) as segment:
            any(map(read_checkpoint, segment.lines_before(segment.end)))
