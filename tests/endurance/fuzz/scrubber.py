"""No line that passes the scrubber hands a client the secret, and JSON stays JSON."""

import base64
import json
from urllib.parse import quote

from mtlsgw.protocol.backend_side import parse_line
from mtlsgw.protocol.messages import encode
from mtlsgw.secrets.scrub import Scrubber
from tests.endurance.fuzz.oracle import NOT_JSON, loads

SECRET = 'k3y/é"9 Zq7x'
scrub = Scrubber([SECRET])
FORMS = [SECRET, quote(SECRET), json.dumps(SECRET), base64.b64encode(SECRET.encode()).decode()]
SEEDS = [
    json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"a": form}}, ensure_ascii=escaped).encode()
    for form in FORMS
    for escaped in (False, True)
]
WORDS = [rb"\u006b", rb"\/", rb"\\", b"%6B", rb"\ud83d", b"\xff", b"ready> ", b"NaN", b'"']


def check(data):
    scrubbed = scrub(data)
    assert SECRET.encode() not in scrubbed
    assert loads(scrubbed) is not NOT_JSON or loads(data) is NOT_JSON
    if line := parse_line(scrubbed):
        assert json.dumps(SECRET)[1:-1] not in json.dumps(loads(encode(line)), default=repr)
