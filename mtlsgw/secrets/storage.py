"""Opening the store and the keys that a configuration names. Every command does it here.

The settings `store` and `store_key` may refer to secrets. Those cannot be kept in the store, so
they come from a systemd credential or a file beside the master key, and no backend may use them.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import quote

from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets.broker import WEBHOOK, credentials_folder
from mtlsgw.secrets.values import read_value
from mtlsgw.settings.model import Config, Settings
from mtlsgw.settings.templates import PLACEHOLDER, expand, references
from mtlsgw.store.commits import CommitCounter, commits_path
from mtlsgw.store.keys import Keys, master_path
from mtlsgw.store.records import Transaction
from mtlsgw.store.sqlite import Sqlite, store_path
from mtlsgw.store.store import Store
from pki.errors import UserError

# The kind and key of the record that identifies the fleet's master key.
FLEET, KEY = "fleet", "key-fingerprint"
RESTORING = "restoring"  # The folder in which a restore does its work.
LOG_FILES = "audit/audit*.jsonl"


def open_store(config: Config) -> Store:
    """Open the configured store. In a fleet, check that this node has the fleet's key.

    Call it before `load_keys`, which would make a new key on a node that has none.
    """
    state_dir = config.settings.state_dir
    require_no_restore(state_dir)
    if config.settings.store is None:
        require_whole_state(state_dir)
        return Store(Sqlite(store_path(state_dir), CommitCounter(state_dir)))
    if (left := store_path(state_dir)).exists():
        raise UserError(
            f"the blocks and secrets in {left} would be left behind; bring them along with"
            " `mtlsgw store migrate`, or remove that file to go on without them"
        )
    with ExitStack() as failing:
        store = failing.enter_context(closing(connect_store(config)))
        try:
            store.transact_here(lambda records: _join(records, config), lock=FLEET)
        except Refused as refusal:
            raise UserError(f"cannot open the store: {refusal.detail}") from None
        failing.pop_all()
    return store


def load_keys(config: Config) -> Keys:
    """Load the master key from `store_key`, or else from the state folder."""
    if config.settings.store_key is None:
        require_no_restore(config.settings.state_dir)
        if config.settings.store is None and not master_path(config.settings.state_dir).exists():
            require_whole_state(config.settings.state_dir)
        return Keys.load(config.settings.state_dir)
    if config.settings.store is None:
        raise UserError("`store_key` is the key of a fleet; set `store` too, or remove it")
    return Keys.parse(_resolve(config, config.settings.store_key), "the secret in `store_key`")


def connect_store(config: Config, backup: Path | None = None) -> Store:
    """Connect to a fleet's store, without checking this node's key against it.

    A secret or certificate that the state folder lacks is taken from the unpacked `backup`.
    """
    assert config.settings.store is not None
    try:
        from mtlsgw.store.postgres import Postgres, read_url
        from mtlsgw.store.shared import SharedStore
    except ImportError:
        advice = "install 'psycopg[binary]' in the gateway's Python environment"
        raise UserError(f"`store` needs psycopg; {advice}") from None

    config.settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    parameters = read_url(_resolve(config, config.settings.store, backup))
    for name in ("sslcert", "sslkey", "sslrootcert", "sslcrl"):
        if parameters.get(name, "system") != "system":
            parameters[name] = str(_file(config, config.path.parent / parameters[name], backup))
    _require_hidden_key(config, parameters, backup)
    return SharedStore(Postgres(parameters))


def _file(config: Config, path: Path, backup: Path | None) -> Path:
    """The path itself or, if it is missing from the state folder, its place in the backup."""
    if backup and not os.path.lexists(path):
        with suppress(ValueError):  # It lies elsewhere.
            return backup / path.resolve().relative_to(config.settings.state_dir.resolve())
    return path


def _join(records: Transaction, config: Config) -> None:
    state_dir = config.settings.state_dir
    if records.get(FLEET, KEY) is None and has_history(state_dir):
        restore = "restore the database, or check that `store` names the right one"
        raise _lost("the store's database is empty", "every block", restore, state_dir)
    require_key(records, config)


def require_key(records: Transaction, config: Config) -> None:
    """Raise UserError unless this node has the fleet's key. Hold the lock FLEET.

    The first node's key becomes the fleet's.
    """
    settings, known = config.settings, records.get(FLEET, KEY)
    if known is None:
        records.put(FLEET, KEY, load_keys(config).fingerprint)
        return
    has_one = settings.store_key or master_path(settings.state_dir).exists()
    if not has_one or load_keys(config).fingerprint != known:
        place = "the secret in `store_key`" if settings.store_key else None
        raise UserError(
            f"this node lacks the fleet's key; put what `mtlsgw store key` prints on another"
            f" node into {place or master_path(settings.state_dir)}"
        )


def _require_hidden_key(config: Config, parameters: dict[str, str], backup: Path | None) -> None:
    """Require the database's client key to lie in a folder that no sandbox can reach."""
    keys = master_path(config.settings.state_dir).parent
    folders = keys, credentials_folder(), backup and master_path(backup).parent
    hidden = [folder.resolve() for folder in folders if folder]
    key = Path(parameters.get("sslkey", "/")).resolve()
    if os.path.exists(parameters["sslcert"]) and key.parent not in hidden:
        raise UserError(
            f"a backend might read the key of the store's certificate; move it into {keys}, or make"
            " it a systemd credential, and name it with sslkey= in `store`"
        )


# A store that was lost is never replaced by an empty one unasked.


def require_no_restore(state_dir: Path) -> None:
    if (state_dir / RESTORING).exists():
        raise UserError(
            f"a restore into {state_dir} is running or was interrupted; wait for it, or run"
            " `mtlsgw restore FILE` again to finish it"
        )


def require_whole_state(state_dir: Path) -> None:
    """Raise UserError if a single gateway has run here, and its store or master key is gone."""
    restore = "run `mtlsgw restore FILE`"
    if is_store_lost(state_dir) and has_history(state_dir):
        what = f"{store_path(state_dir)} is missing or empty"
        raise _lost(what, "every block", restore, state_dir)
    if not master_path(state_dir).exists() and has_history(state_dir):
        what = f"{master_path(state_dir)} is missing"
        raise _lost(what, "every secret and used idempotency key", restore, state_dir)


def is_store_lost(state_dir: Path) -> bool:
    """Whether a single gateway's store is missing, or is empty although it has had records.

    Version 0.1.0 counted no commits, and may have stored nothing. But it stored each block.
    """
    path = store_path(state_dir)
    if not (path.exists() and path.stat().st_size):
        return True
    try:
        with closing(sqlite3.connect(path)) as database:
            if not database.execute("PRAGMA table_info(records)").fetchall():
                return True
            if database.execute("SELECT 1 FROM records LIMIT 1").fetchall():
                return False
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot open the store {path}: {error}") from None
    except sqlite3.Error as error:
        raise UserError(f"{path} is damaged ({error}); run `mtlsgw restore FILE`") from None
    return commits_path(state_dir).exists() or any(
        b'"method":"admin/block"' in line and b'"decision":"allowed"' in line
        for line in _log_lines(state_dir)
    )


def has_history(state_dir: Path) -> bool:
    """Whether the audit log has more than checkpoints, which a failed first start leaves too."""
    return any(b'"type":"checkpoint"' not in line for line in _log_lines(state_dir))


def _log_lines(state_dir: Path) -> Iterator[bytes]:
    for path in state_dir.glob(LOG_FILES):
        with path.open("rb") as lines:
            yield from lines


def _lost(what: str, loss: str, restore: str, state_dir: Path) -> UserError:
    return UserError(
        f"{what}, but the audit log shows that this gateway has run, so {loss} would be lost;"
        f" {restore}. To start afresh instead, rename {state_dir / 'audit'}"
    )


# The secrets that open the store.


def secret_path(config: Config, name: str) -> Path:
    """The file for a secret that is needed to open the store."""
    return master_path(config.settings.state_dir).with_name(f"{name}.secret")


def secret_names(settings: Settings) -> list[str]:
    """The names of the secrets that `store` and `store_key` refer to."""
    texts = settings.store, settings.store_key
    return [name for text in texts for _, name in references(text or "")]


def check_store_secrets(settings: Settings) -> list[str]:
    """Return an error for each other user of a secret which opens the store."""
    users = {backend: its.uses("secret") for backend, its in settings.backends.items()}
    in_webhook = [name for _, name in references(settings.approvals.webhook or "")]
    return [
        f"the secret {name} opens the store, so {user} may not have it"
        for name in secret_names(settings)
        for user, used in [*users.items(), (WEBHOOK, in_webhook)]
        if name in used
    ]


def _resolve(config: Config, text: str, backup: Path | None = None) -> str:
    """Fill in a setting's secrets. Those that are only part of a URL are percent-encoded."""
    if whole := PLACEHOLDER.fullmatch(text):
        return _secret(config, whole[2], backup)
    return expand(text, lambda _, name: quote(_secret(config, name, backup), safe=""))


def _secret(config: Config, name: str, backup: Path | None) -> str:
    if problems := check_store_secrets(config.settings):
        raise UserError(problems[0])
    credentials, own = credentials_folder(), _file(config, secret_path(config, name), backup)
    for file in [*([credentials / name] if credentials else []), own]:
        if os.path.lexists(file):
            return read_value(file, name)
    raise UserError(
        f"the secret {name} is needed to open the store, so it cannot be kept there;"
        f" run `mtlsgw store secret {name}` on this node, or give it as a systemd credential"
    )
