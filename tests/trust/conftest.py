import time
from contextlib import asynccontextmanager

import pytest
import trio

from mtlsgw.identity.trust import Trust
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings import model
from mtlsgw.store.store import Store
from pki.files import replace_file
from tests.support.certs import Issuer


class Site:
    """A gateway's files and store, and the Trust over them."""

    def __init__(self, folder):
        self.folder = folder
        self.ca = Issuer()
        self.ca_file, self.crl_file = folder / "ca.pem", folder / "crl.pem"
        self.server = self.ca.issue_server().save(folder / "server")
        self.store = Store.open(folder / "state")
        self.trusts(self.ca)

    def trusts(self, *issuers):
        self.ca_file.write_bytes(b"".join(issuer.pem for issuer in issuers))
        self.put(b"".join(issuer.crl() for issuer in issuers))

    def put(self, crls):
        replace_file(self.crl_file, crls)

    async def start(self, *, crl=None, name=None, previous=None, **trust):
        places = tuple(map(str, [self.crl_file] if crl is None else crl))
        settings = model.Settings(
            tls=model.Tls(self.server / "cert.pem", self.server / "key.pem"),
            trust=model.TrustSettings(**{"ca": (self.ca_file,), "crl": places, **trust}),
            name=name,
        )
        self.trust = await Trust.load(settings, self.store, previous)
        return self.trust

    async def restart(self, **options):
        self.store.database.close()
        self.store = Store.open(self.folder / "state")
        return await self.start(**options)

    @asynccontextmanager
    async def running(self):
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self.trust.run)
            yield
            tasks.cancel_scope.cancel()

    def caller(self, holder):
        return self.trust.identify(holder.der, time.time())

    def validity(self, holder, later=0):
        """As an open stream sees it: None, or the Reason. The whole is kept as `refusal`."""
        try:
            self.trust.check(self.caller(holder), time.time() + later)
        except Refused as refusal:
            self.refusal = refusal
            return refusal.reason
        return None

    async def request(self, holder, later=0):
        await self.trust.refresh()
        return self.validity(holder, later)

    def warnings(self, later=0):
        return "\n".join(self.trust.warnings(time.time() + later))

    async def until(self, condition):
        with trio.fail_after(60):
            while not condition():
                await trio.sleep(0.02)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.store.database.close()
