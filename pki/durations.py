"""Lengths of time as people write and read them."""

import re

from pki.errors import UserError

# Lengths of time as people write and read them.

UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_duration(text: str) -> float:
    """Seconds in `30s`, `5m`, `8h` or `90d`. A bare number could mean any of them."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([a-z]+)\s*", text)
    if not match or match[2] not in UNIT_SECONDS:
        raise ValueError(f"{text!r} is not a duration; write a unit, as in 30s, 5m, 8h or 90d")
    return float(match[1]) * UNIT_SECONDS[match[2]]


def describe_duration(seconds: float) -> str:
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, size = next((u for u in units if seconds >= 2 * u[1]), ("second", 1))
    count = round(seconds / size)
    return f"{count} {unit}{'' if count == 1 else 's'}"


def describe_moment(moment: float, now: float) -> str:
    span = describe_duration(abs(moment - now))
    return f"in {span}" if moment > now else f"{span} ago"


# How long things last, in seconds.

DAY = 86400

# Everything is dated this far back, so that a gateway whose clock lags accepts it at once. The
# amount never varies: notBefore plus this is the second in which a certificate was issued.
BACKDATE_SECONDS = 300

LEAF_SECONDS = 90 * DAY
CRL_SECONDS = 180 * DAY
INTERMEDIATE_SECONDS = 1825 * DAY
ROOT_SECONDS = 3650 * DAY
LONGEST_SECONDS = 36500 * DAY


def parse_lifetime(days: str | None, duration: str | None) -> float | None:
    """From a number of days or a duration such as `8h`, whichever is given."""
    if days is not None and duration is not None:
        raise UserError("days and valid-for say the same thing; give one of them")
    if days is not None and not days.isdecimal():
        raise UserError(f"days must be a whole number, not {days!r}; for less, use valid-for 8h")
    text = duration if days is None else f"{days}d"
    return None if text is None else parse_span(text)


def parse_span(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not 1 <= seconds <= LONGEST_SECONDS:
        raise UserError(f"{text!r} is out of range; give between one second and 100 years")
    return seconds
