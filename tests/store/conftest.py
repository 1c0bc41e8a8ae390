from contextlib import ExitStack, closing

import pytest

from mtlsgw.store.store import Store
from tests.store.server import Server


@pytest.fixture(scope="session")
def postgres():
    with closing(Server()) as server:
        yield server


@pytest.fixture
def database(postgres):
    return postgres.database()


@pytest.fixture
def node(postgres, database):
    """Opens the same database anew at each call, as another node would."""
    from mtlsgw.store.postgres import Postgres, read_url
    from mtlsgw.store.shared import SharedStore

    def open_one():
        store = SharedStore(Postgres(read_url(postgres.url(database))))
        return opened.enter_context(closing(store))

    with ExitStack() as opened:
        yield open_one


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.outside)])
def opener(request, tmp_path):
    """As `node`, for either database."""
    if request.param == "postgresql":
        yield request.getfixturevalue("node")
        return
    with ExitStack() as opened:
        yield lambda: opened.enter_context(closing(Store.open(tmp_path)))
