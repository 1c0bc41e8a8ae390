"""A grant has one encoding, holds no hidden text, and survives the CA's ledger."""

import unicodedata

from pki import extension
from pki.grant import grant_as_json, grant_from_json

GRANTS = [
    {},
    {"allow": ["web_search", "summarization"]},
    {"allow": ["files/read_*", "tag:ops", "resources:*", "prompts:docs"], "deny": ["*/rm"]},
    {"allow": ["*/*"], "access": ["read", "destructive"], "roles": ["admin"]},
    {"access": [], "attributes": {"tenant": "Zürich", "a": "b"}, "gateways": ["prod"]},
    {"approves": ["tag:payments", "tool:tag:x"], "roles": ["auditor"]},
]
SEEDS = [extension.encode(grant_from_json(grant)) for grant in GRANTS]
NO_ROLES = b"\xa5\x03\x03\x01\x00"  # Legal, and the same as leaving them out.
SEEDS.append(b"\x30\x0a\x02\x01\x01\x30\x00" + NO_ROLES)
WORDS = [b"\x30\x00", b"\x0c\x01*", b"\x03\x01\x00", b"\x81", b"name"]


def _is_plain(text):
    return {"Cc", "Cf"}.isdisjoint(map(unicodedata.category, text))


def check(data):
    try:
        grant = extension.decode(data)
    except extension.MalformedGrant as error:
        assert _is_plain(str(error))
        return
    assert extension.encode(grant) == data or (data.endswith(NO_ROLES) and not grant.roles)
    assert grant_from_json(grant_as_json(grant)) == grant
    texts = [selector.value for selector in (*grant.allow, *grant.deny, *grant.approves)]
    texts += [*grant.gateways, *(text for pair in grant.attributes for text in pair)]
    assert all(text and _is_plain(text) for text in texts)
    assert len(dict(grant.attributes).keys() - {"name"}) == len(grant.attributes)
