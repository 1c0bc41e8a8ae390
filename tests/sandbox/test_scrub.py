import base64
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.secrets import scrub as scrubbing
from mtlsgw.secrets.scrub import REPLACEMENT, Scrubber

SECRETS = st.text('kKqQ79 "\\/+%é😀&=\n', min_size=8, max_size=30).map(lambda s: f"z{s}z")
ENCODINGS = [
    str,
    quote,
    quote_plus,
    lambda text: quote(quote(text, safe=""), safe=""),
    lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("/", "\\/"),
]
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def through(scrub, text):
    return json.loads(scrub(json.dumps({"a": [{"b": text}]}).encode()))["a"][0]["b"]


@seeded
@given(SECRETS)
def test_every_encoding_is_replaced(secret):
    scrub = Scrubber([secret])
    for encode in ENCODINGS:
        assert through(scrub, f"<{encode(secret)}>") == f"<{REPLACEMENT}>"
        assert scrub(f"\xff<{encode(secret)}>".encode()) == f"\xff<{REPLACEMENT}>".encode()


@seeded
@given(SECRETS, st.integers(0, 60), st.integers(0, 3))
def test_base64_is_replaced_at_any_alignment_and_still_decodes(secret, before, after):
    scrub, data = Scrubber([secret]), b"a" * before + secret.encode() + b"b" * after
    for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes):
        decoded = base64.urlsafe_b64decode(through(scrub, encode(data).decode()))
        assert len(decoded) == len(data) and secret.encode()[1:-1] not in decoded


@pytest.mark.parametrize(
    ("secret", "line", "expected"),
    [
        ("12345678", b'{"n":912345678,"m":1.50}', b'{"n":"9[redacted]","m":1.50}'),
        ("nabcde1", b'["\\nabcde1"]', b'["\\nabcde1"]'),
        ('ab","cd', b'["ab","cd"]', b'["ab","cd"]'),
        ("abcde1", b'{"\\u0061bcde1":1}', b'{"[redacted]":1}'),
        ("BEGIN\n0123456789abcdef\nEND", b"got 0123456789abcdef", b"got [redacted]"),
    ],
)
def test_json_stays_json(secret, line, expected):
    assert Scrubber([secret])(line) == expected


def test_a_long_repetitive_secret_in_a_long_line():
    secret, padding = "a" * 30_000 + "b", "a" * 1_000_000
    assert through(Scrubber([secret]), padding + secret) == padding + REPLACEMENT


@seeded
@given(SECRETS, st.lists(st.sampled_from(['"', "\\", "é", "\n", "%41", "x" * 700]), max_size=40))
def test_a_long_message_keeps_all_but_its_secrets(secret, bits):
    scrub, filler = Scrubber([secret]), "".join(bits) * 9

    def message(word):
        return [{filler: [f"{filler}<{word}>", 1234567, filler]}, f"<{word}>"] * 3

    for encode in ENCODINGS[:3]:
        for escaping in (True, False):
            line = json.dumps(message(encode(secret)), ensure_ascii=escaping).encode()
            assert json.loads(scrub(line)) == message(REPLACEMENT)


def test_only_the_surroundings_of_a_secret_are_decoded(monkeypatch):
    decoded, real = [], scrubbing._in_string
    monkeypatch.setattr(
        scrubbing, "_in_string", lambda *a: decoded.append(len(a[0][a[1]])) or real(*a)
    )
    rows = [{"name": "a row like any other\n"}] * 20_000
    line = json.dumps([rows, "a-secret-value", "x" * 10**6 + "%41", rows]).encode()
    assert Scrubber(["a-secret-value"])(line) == line.replace(
        b"a-secret-value", REPLACEMENT.encode()
    )
    assert 0 < sum(decoded) < 10_000


@pytest.mark.parametrize(
    ("secret", "said", "expected"),
    [
        (
            '{"Authorization": "Bearer ntn_12345678"}',
            "Bearer ntn_12345678",
            f"Bearer {REPLACEMENT}",
        ),
        ("mysql://app:p%40ss-word1@db/app", "password=p@ss-word1", f"password={REPLACEMENT}"),
        ("postgres://postgres:postgres@db/app", "postgres_query", "postgres_query"),
    ],
)
def test_the_token_within_a_secret_is_replaced_alone_too(secret, said, expected):
    assert through(Scrubber([secret]), said) == expected


COMMON = ["postgres", "PLATFORM", "Google", "root", "1234", "a", 'p"w']


@pytest.mark.parametrize("secret", COMMON)
def test_a_plain_word_stays_in_results(secret):
    file = base64.b64encode(f"image: {secret}".encode()).decode()
    result = {"name": f"{secret}_search", "key": f"{secret}-123", secret: [secret, 1234, file]}
    line = json.dumps([result, json.dumps(result), f"the token expired, says {secret}"]).encode()
    assert Scrubber([secret])(line) == line


@pytest.mark.parametrize("secret", COMMON)
@pytest.mark.parametrize(
    "place",
    ["PGPASSWORD={} x", "wrong password '{}'", "db://ada:{}@host", "?api_key={}&b", "Bearer {}"],
)
def test_a_plain_word_is_replaced_where_it_is_labelled(secret, place):
    scrub, said, expected = Scrubber([secret]), place.format(secret), place.format(REPLACEMENT)
    assert through(scrub, said) == expected
    assert scrub(said.encode()) == expected.encode()
    assert REPLACEMENT in through(scrub, quote(said, safe=""))


@pytest.mark.parametrize("secret", COMMON)
def test_a_plain_word_is_replaced_under_a_labelled_key_and_in_basic_authentication(secret):
    scrub = Scrubber([secret])
    said, expected = ({"user": secret, "dbPassword": word} for word in (secret, REPLACEMENT))
    assert json.loads(scrub(json.dumps(said).encode())) == expected
    assert json.loads(through(scrub, json.dumps(said))) == expected
    for user in ("x", "xy", "xyz"):
        header = "Basic " + base64.b64encode(f"{user}:{secret}".encode()).decode()
        assert through(scrub, header) != header


def test_a_short_secret_leaves_json_valid():
    assert Scrubber(["1234"])(b'{"pin":1234,"n":1234}') == b'{"pin":"[redacted]","n":1234}'
    for secret in ("true", "{", '","'):
        line = b'[{"token":true},{"token":{"token":"","b":1}}]'
        assert Scrubber([secret])(line) == line


@pytest.mark.parametrize("secret", ["hunter2", "sWordFish", "kqzxwvbn", "abcdefghijklmnop"])
def test_any_other_secret_is_replaced_everywhere(secret):
    assert through(Scrubber([secret]), f"x{secret}_search") == f"x{REPLACEMENT}_search"


@pytest.mark.parametrize("filler", ["😀", "\\", "a\n"])
def test_a_secret_is_replaced_wherever_a_long_text_is_cut(monkeypatch, filler):
    secret = 'z0t-"é"/this'
    scrub = Scrubber([secret, "hunter"])
    said = [*(encode(secret) for encode in ENCODINGS), "password=hunter"] * 100
    text = "".join(f"{filler * (n % 97)}{each} hunter " for n, each in enumerate(said))
    line, results = json.dumps(text, ensure_ascii=False).encode(), set()
    for size in (len(line), 1, 2, 1001):
        monkeypatch.setattr(scrubbing, "PIECE", size)
        results.add(json.loads(scrub(line)))
    assert [result.count(REPLACEMENT) for result in results] == [len(said)]
