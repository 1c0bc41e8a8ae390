"""Telling a credential from a setting, by its name and its shape, and from an example's blank.

Both mistakes do harm: a missed credential is written into the configuration, and a setting that
becomes a secret is scrubbed out of results. So a verdict that is only probable is asked about
by the importer, and only what is `unmistakable` keeps a configuration from loading.
"""

import enum
import os
import re
from collections.abc import Iterator

from mtlsgw.secrets.values import is_common_text
from mtlsgw.settings.templates import PLACEHOLDER


class Verdict(enum.IntEnum):
    """What a value is. Of two verdicts, the greater counts."""

    SETTING = 0
    PROBABLY_SETTING = 1
    PROBABLY_CREDENTIAL = 2
    CREDENTIAL = 3

    @property
    def is_credential(self) -> bool:
        return self >= Verdict.PROBABLY_CREDENTIAL


# Names, as lower-case words with `_` between them.

_SECRET_WORD = (
    r"(?:token|secret|passw(?:or)?d|passphrase|passcode|credentials?|cookies?|authorization"
    r"|(?:api|access|private|secret|license|signing|encryption|master|app|admin|service)_?keys?"
    r"|(?<![a-z])(?:(?:db|pg)?pass|pwd?|pat|pin|bearer|jwt|creds|mnemonic|totp|secret_id))"
)
SECRET_NAME = re.compile(rf"{_SECRET_WORD}(?:_?\d+)?$")
# TOKEN_PROD and SERVICE_KEY may be secret; TOKEN_FILE and PROJECT_KEY are not.
DOUBTFUL_NAME = re.compile(
    rf"{_SECRET_WORD}_|webhook|(?:session|key)_id$"
    r"|(?<![a-z])(?:keys?|auth|dsn|session|sid|seed|salt|license|signature|sig|login)$"
)
PUBLIC_NAME = re.compile(
    r"(?:file|path|dir|folder|store|storage|mode|type|method|provider|name|user|email|limit|length"
    r"|ttl|timeout|expiry|enabled|required|stdin|header|prefix|scopes?|region|host|port|domain"
    r"|issuer|audience|env|var|helper|command|source|version|model)$"
    r"|(?<!webhook)_(?:url|uri|endpoint)$|^(?:no|use|skip|disable|enable|allow|require)_"
    r"|(?:project|space|issue|team|board|partition|sort|primary|cache|object|public)_?keys?$"
)
ID_NAME = re.compile(r"(?<![a-z])(?:ids?|uuid|guid|ref|sha|commit|hash|tenant|account|profile)$")
# Names whose value often holds a password.
CONNECTION_NAME = re.compile(
    r"(?:database|db|mongo\w*|redis|postgres\w*|pg|mysql|amqp|conn\w*)_(?:url|uri|str\w*)$|headers$"
)
SWITCHES = {"", "true", "false", "yes", "no", "on", "off", "none", "null", "auto", "0", "1"}

# Shapes.

_TOKEN_PREFIX = (
    r"(?:(?<![\w/.-])|(?<=://))"
    r"(?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|[sr]k[-_]|AKIA|ASIA|AIza|eyJ"
    r"|ntn_|sbp_|figd_|hf_|npm_|glsa_|sntry[su]_|lin_api_|tvly-|pplx-|ATATT|ya29\.)"
)
SECRET_SHAPE = re.compile(
    r"://[^/\s:@]*:[^\s]+@"  # A password in a URL
    r"|(?<![^\s=])[\w.-]+[:/](?!//)[^\s@/:]+@(?:tcp\(|//|[\w.-]+:\d+[/:])"  # Go's, and Oracle's
    r"|^Bearer \S+$|(?i:\b(?:bearer|basic)\s+)(?![a-z]+\b(?![-.]))[\w+%.~/-]{6}"
    rf"|{_TOKEN_PREFIX}[\w-]{{12}}"
    r"|PRIVATE KEY-----|/(?:services/T\w+/B\w+|api/webhooks/\d+)/\w"  # Slack's and Discord's hooks
)
PREFIXED_TOKEN = re.compile(rf"{_TOKEN_PREFIX}([\w-]{{16}}[\w.-]*)")
URL_PASSWORD = re.compile(
    r"://(?!(?i:(?:my)?user(?:name)?:(?:my)?pass(?:word)?@))"  # A manual's example
    r"[^/\s:@]*:(?!\d+(?:[\"']|[,;&]\w+=))"  # A port, and later an e-mail address
    r"([^/?#\s]+)@(?!sha256:)"  # An image's tag and digest
)
# What only begins like a token: a host's name, AWS's examples, and words of another length than
# its keys have.
LOOK_ALIKE = re.compile(r"(?<=://)[\w-]+\.[^/\s@]+(?![^/\s])|\w*EXAMPLE|A[KS]IA(?!\w{16}\b)")
CAMEL_CASE = re.compile(r"[a-z]*(?:[A-Z][a-z]{2,}){2,}")
PRIVATE_KEY = re.compile(r"PRIVATE KEY-----(?:\s|\\n)*[A-Za-z0-9+/]{20}")
# A reference that a shell or the server itself fills in.
VARIABLE_REFERENCE = re.compile(r"\$\{[^}]*\}|\$\([^)]*\)|\$[A-Z_][A-Z0-9_]*")
REFERENCE_IN_SCRIPT = re.compile(rf"{VARIABLE_REFERENCE.pattern}|\$(?:[a-z_]+|\d)")
# A name and its value inside a text: in a query, a connection string, a header or JSON.
PAIR = re.compile(
    r"""(?<![\w/.-])([A-Za-z_][\w.-]*)\\?["']?(?:\s*=\s*|:\s+|:(?=\\?["'])|(?<=[yn]):(?!/))"""
    r"""\\?["']?(?:(?:Bearer|Basic|Token) +)?+(?=([^\s"'\\&;,]+))"""
)
OPTION = re.compile(r"""(?<!\S)--([\w-]+) +["']?([^\s"'-]\S*)""")  # In a command line.
UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# What is public however random it looks: a host's name, and a pinned commit or image.
PUBLIC_PART = re.compile(r"(?<=://)[^/@\s]+(?=/|$)|(?:@sha256:|[@#])[0-9a-f]{7,64}\b")
PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
SYMBOLS = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!#$%^&*])[^\s/:{}\[\]]{8,64}")

EXAMPLE = re.compile(
    r"(?i)<[a-z][\w .:/'-]*>|(?<![a-z0-9])(?:your|(?:insert|replace|paste|enter)(?!.{0,3}$))[-_ ]"
    r"|[-_ ]here(?![a-z0-9])|placeholder|(?<![a-z0-9])x{3,}(?![a-z0-9])|x{8}|\*{3}|\.{3}(?!/)|…"
    r"|^(?:todo|tbd|fixme|redacted|replace_?me|change_me|your(?:api|access)?(?:key|token|password)"
    r"|\[[a-z_ -]+\]|\{[\w -]+\})$|(?:^|/)path/to/|^[你您]的"
)
NAME_AS_VALUE = re.compile(r"(?i)(?:my[-_ ]?)?(?:api|access|auth)[-_ ]?(?:key|token)")


def judge(name: str, value: str) -> Verdict:
    """The verdict on the value of a variable or an option. `name` may be empty."""
    if is_file(value):
        return Verdict.SETTING
    pairs = (_by_name(*pair) for pair in PAIR.findall(value) + OPTION.findall(value))
    return max(_by_name(name, value), _by_shape(name, value), *pairs)


def unmistakable(text: str) -> Iterator[str]:
    """Say what each certain credential in a setting is, in words that do not quote it.

    Templates, references to variables and examples' blanks are none.
    """
    text = PLACEHOLDER.sub("${}", text)
    passwords = URL_PASSWORD.findall(text)
    for password in passwords:
        if not reference_pattern(text).fullmatch(password) and not is_example(password):
            yield "a URL's password"
    if PRIVATE_KEY.search(text):
        yield "a private key"
    else:
        yield from ("a token" for token in tokens_in(text) if token not in passwords)


def reference_pattern(text: str) -> re.Pattern[str]:
    """What counts as a variable in this text. In a single word, `$ummer` may be a password."""
    return REFERENCE_IN_SCRIPT if len(text.split()) > 1 else VARIABLE_REFERENCE


def tokens_in(text: str) -> list[str]:
    """The tokens with a known prefix. Words after one, as in sk-learn-model-server, make none."""
    shaped = (each for each in PREFIXED_TOKEN.finditer(text) if _is_generated(each[1]))
    found = [each[0] for each in shaped if not LOOK_ALIKE.match(text, each.start())]
    # Any JSON in base64 begins with eyJ. A token has a signature too.
    signed = (token for token in found if not token.startswith("eyJ") or token.count(".") >= 2)
    return [token for token in signed if not is_example(token)]


def _is_generated(text: str) -> bool:
    """Whether some part of it is too long for a word, or mixes letters and digits as none does."""
    runs = re.findall(r"[A-Za-z0-9]{6,}", text)
    parts = [run for run in runs if not CAMEL_CASE.fullmatch(run)]
    is_long = any(len(part) >= (24 if part.isalpha() and part.islower() else 16) for part in parts)
    return is_long or any(len(PIECE.findall(part)) > max(3, len(part) / 3) for part in parts)


def _by_name(name: str, value: str) -> Verdict:
    words = _words(name)
    if value.lower() in SWITCHES or PUBLIC_NAME.search(words) or is_file(value):
        return Verdict.SETTING
    if SECRET_NAME.search(words):
        return Verdict.CREDENTIAL
    if not DOUBTFUL_NAME.search(words):
        return Verdict.SETTING
    is_harmless = is_common_text(value) and not words.endswith("key")
    return Verdict.PROBABLY_SETTING if is_harmless else Verdict.PROBABLY_CREDENTIAL


def _by_shape(name: str, value: str) -> Verdict:
    if SECRET_SHAPE.search(value):
        return Verdict.CREDENTIAL
    is_path = re.match(r"~/|/[A-Za-z.][a-z\d_.-]+(?:/|$)", value)
    if is_path or not _is_random(PUBLIC_PART.sub("", value)):
        return Verdict.SETTING
    is_id = ID_NAME.search(_words(name))
    return Verdict.PROBABLY_SETTING if is_id else Verdict.PROBABLY_CREDENTIAL


def _is_random(text: str) -> bool:
    """Whether it holds a UUID, or a long run whose letters and digits do not form words."""
    runs = re.findall(r"[A-Za-z0-9]{16,}|$", text) + re.findall(r"[\w+/-]{24,}", text)
    counts = ((len(PIECE.findall(run)), run) for run in runs)
    is_choppy = any(n >= (6 if run.isalnum() else 12) and len(run) / n < 3.4 for n, run in counts)
    is_long = any(len(run) >= 20 and run.isalnum() and re.search(r"\d\D+\d", run) for run in runs)
    return is_choppy or is_long or bool(UUID.search(text) or SYMBOLS.fullmatch(text))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).strip("_").lower()


def names_credential(name: str) -> bool:
    """Whether a variable of this name, whose value is unknown, probably holds a credential."""
    return judge(name, "some-value").is_credential or bool(CONNECTION_NAME.search(_words(name)))


def is_file(value: str) -> bool:
    """Whether the value is a path. A leading slash is not enough: base64 can have one too."""
    is_path = re.match(r"/|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]", value)
    is_named = re.search(r"\.\w{1,7}$|[/\\]\.\w+[/\\]", value)
    return bool(is_path and (is_named or os.path.exists(os.path.expanduser(value))))


def is_example(value: str) -> bool:
    """Whether the value is a blank that a README left to be filled in, such as YOUR_KEY_HERE."""
    return bool(EXAMPLE.search(value))


def is_example_credential(value: str) -> bool:
    """The same, where a credential's name, such as GITHUB_TOKEN, also stands for its value."""
    is_a_name = re.fullmatch(r"[A-Z]+(?:_[A-Z]+)+|\$[A-Za-z_]+", value)
    is_a_name = is_a_name if SECRET_NAME.search(_words(value)) else None
    return is_example(value) or bool(is_a_name or NAME_AS_VALUE.fullmatch(value))
