"""Opening the store and the keys that a configuration names. Every command does it here.

The settings `store` and `store_key` may refer to secrets. Those cannot be kept in the store, so
they come from a systemd credential or a file beside the master key, and no backend may use them.
"""

import os
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import quote

from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets.broker import credentials_folder
from mtlsgw.secrets.values import read_value
from mtlsgw.settings.model import Config, Settings
from mtlsgw.settings.templates import PLACEHOLDER, expand, references
from mtlsgw.store.keys import Keys, master_path
from mtlsgw.store.records import Transaction
from mtlsgw.store.sqlite import store_path
from mtlsgw.store.store import Store
from pki.errors import UserError

# The kind and key of the record that identifies the fleet's master key.
FLEET, KEY = "fleet", "key-fingerprint"


def open_store(config: Config) -> Store:
    """Open the configured store. In a fleet, check that this node has the fleet's key.

    Call it before `load_keys`, which would make a new key on a node that has none.
    """
    if config.settings.store is None:
        return Store.open(config.settings.state_dir)
    if (left := store_path(config.settings.state_dir)).exists():
        raise UserError(
            f"the blocks and secrets in {left} would be left behind; bring them along with"
            " `mtlsgw store migrate`, or remove that file to go on without them"
        )
    with ExitStack() as failing:
        store = failing.enter_context(closing(connect_store(config)))
        try:
            store.transact_here(lambda records: require_key(records, config), lock=FLEET)
        except Refused as refusal:
            raise UserError(f"cannot open the store: {refusal.detail}") from None
        failing.pop_all()
    return store


def load_keys(config: Config) -> Keys:
    """Load the master key from `store_key`, or else from the state folder."""
    if config.settings.store_key is None:
        return Keys.load(config.settings.state_dir)
    if config.settings.store is None:
        raise UserError("`store_key` is the key of a fleet; set `store` too, or remove it")
    return Keys.parse(_resolve(config, config.settings.store_key), "the secret in `store_key`")


def connect_store(config: Config) -> Store:
    """Connect to a fleet's store, without checking this node's key against it."""
    assert config.settings.store is not None
    try:
        from mtlsgw.store.postgres import Postgres, read_url
        from mtlsgw.store.shared import SharedStore
    except ImportError:
        advice = "install 'psycopg[binary]' in the gateway's Python environment"
        raise UserError(f"`store` needs psycopg; {advice}") from None

    config.settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    parameters = read_url(_resolve(config, config.settings.store))
    for name in ("sslcert", "sslkey", "sslrootcert", "sslcrl"):
        if parameters.get(name, "system") != "system":
            parameters[name] = str(config.path.parent / parameters[name])
    _require_hidden_key(config, parameters)
    return SharedStore(Postgres(parameters))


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


def _require_hidden_key(config: Config, parameters: dict[str, str]) -> None:
    """Require the database's client key to lie in a folder that no sandbox can reach."""
    keys = master_path(config.settings.state_dir).parent
    hidden = [folder.resolve() for folder in (keys, credentials_folder()) if folder]
    key = Path(parameters.get("sslkey", "/")).resolve()
    if os.path.exists(parameters["sslcert"]) and key.parent not in hidden:
        raise UserError(
            f"a backend might read the key of the store's certificate; move it into {keys}, or make"
            " it a systemd credential, and name it with sslkey= in `store`"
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
    """Return an error for each backend that uses a secret which opens the store."""
    return [
        f"the secret {name} opens the store, so {backend} may not have it"
        for name in secret_names(settings)
        for backend, its in settings.backends.items()
        if name in its.uses("secret")
    ]


def _resolve(config: Config, text: str) -> str:
    """Fill in a setting's secrets. Those that are only part of a URL are percent-encoded."""
    if whole := PLACEHOLDER.fullmatch(text):
        return _secret(config, whole[2])
    return expand(text, lambda _, name: quote(_secret(config, name), safe=""))


def _secret(config: Config, name: str) -> str:
    if problems := check_store_secrets(config.settings):
        raise UserError(problems[0])
    credentials = credentials_folder()
    for file in [*([credentials / name] if credentials else []), secret_path(config, name)]:
        if os.path.lexists(file):
            return read_value(file, name)
    raise UserError(
        f"the secret {name} is needed to open the store, so it cannot be kept there;"
        f" run `mtlsgw store secret {name}` on this node, or give it as a systemd credential"
    )
