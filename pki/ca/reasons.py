"""Revocation reasons. This module imports nothing, because `--help` lists them."""

UNSPECIFIED = "unspecified"
SUPERSEDED = "superseded"

# From our spelling to that of RFC 5280 (5.3.1). Revocation is final, so there is no hold.
REASONS = {
    UNSPECIFIED: "unspecified",
    "key-compromise": "keyCompromise",
    "ca-compromise": "cACompromise",
    "affiliation-changed": "affiliationChanged",
    SUPERSEDED: "superseded",
    "cessation-of-operation": "cessationOfOperation",
    "privilege-withdrawn": "privilegeWithdrawn",
}

# After these, someone else may hold the key, so it is never certified again.
SUSPECT_KEY_REASONS = frozenset({UNSPECIFIED, "key-compromise", "ca-compromise"})
