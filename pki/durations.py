"""Lengths of time: the CA's default lifetimes, and parsing and describing durations."""

import re

from pki.errors import UserError

UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}

DAY = 86400

# Certificates and CRLs are dated this far back, so that a gateway whose clock lags accepts them at
# once. The amount is fixed: notBefore plus this gives the second in which one was issued.
BACKDATE_SECONDS = 300

LEAF_SECONDS = 90 * DAY
CRL_SECONDS = 180 * DAY
INTERMEDIATE_SECONDS = 1825 * DAY
ROOT_SECONDS = 3650 * DAY
LONGEST_SECONDS = 36500 * DAY


def parse_duration(text: str) -> float:
    """The seconds in `30s`, `5m`, `8h` or `90d`. Raises ValueError, also if there is no unit."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([a-z]+)\s*", text)
    if not match or match[2] not in UNIT_SECONDS:
        raise ValueError(f"{text!r} is not a duration; write a unit, as in 30s, 5m, 8h or 90d")
    return float(match[1]) * UNIT_SECONDS[match[2]]


def describe_duration(seconds: float) -> str:
    """As in "36 hours": rounded, in the largest unit that fits at least twice."""
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, size = next((u for u in units if seconds >= 2 * u[1]), ("second", 1))
    count = round(seconds / size)
    return f"{count} {unit}{'' if count == 1 else 's'}"


def describe_moment(moment: float, now: float) -> str:
    """As in "in 3 days" or "5 minutes ago"."""
    span = describe_duration(abs(moment - now))
    return f"in {span}" if moment > now else f"{span} ago"


def parse_lifetime(days: str | None, duration: str | None) -> float | None:
    """The seconds in `--days` or `--valid-for`, or None if neither is given."""
    if days is not None and duration is not None:
        raise UserError("days and valid-for say the same thing; give one of them")
    if days is not None and not days.isdecimal():
        raise UserError(f"days must be a whole number, not {days!r}; for less, use valid-for 8h")
    text = duration if days is None else f"{days}d"
    return None if text is None else parse_time_span(text)


def parse_time_span(text: str) -> float:
    """The seconds in a duration from one second to 100 years. Raises UserError."""
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not 1 <= seconds <= LONGEST_SECONDS:
        raise UserError(f"{text!r} is out of range; give between one second and 100 years")
    return seconds
