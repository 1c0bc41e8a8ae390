"""The audit page's filters as people type them: each is understood, or its mistake is named."""

from dataclasses import dataclass, field
from difflib import get_close_matches

from mtlsgw.admin.audit import MOST_ROWS, STEPS, Paging
from mtlsgw.admin.request import as_struct
from mtlsgw.audit.reader import parse_time
from mtlsgw.audit.records import OUTCOMES
from mtlsgw.protocol.refusals import Reason, Refused
from pki.errors import UserError

CHOICES = {
    "decision": ("allowed", "refused"),
    "only": ("calls", "events"),
    "outcome": OUTCOMES,
    "reason": tuple(reason.value for reason in Reason),
    "span": tuple(STEPS),
}
PAGING = {
    "limit": f"Write a number from 1 to {MOST_ROWS}.",
    "before": "This is no place in the log. Empty it, to begin with the newest records.",
}


@dataclass
class TypedFilters:
    """The values to search for, and what to show beside their fields."""

    values: dict[str, str]
    mistakes: dict[str, str] = field(default_factory=dict)  # While there is one, nothing is read.
    remarks: dict[str, str] = field(default_factory=dict)

    def respell(self, spellings: dict[str, str]) -> None:
        for name, text in spellings.items():
            self.remarks[name] = f"Nothing matches {self.values[name]}, so this shows {text}."
        self.values |= spellings


def understand(typed: dict[str, str]) -> TypedFilters:
    filters, times = TypedFilters(dict(typed)), {}
    for name in typed.keys() & {"since", "until"}:
        try:
            times[name] = parse_time(typed[name])
        except UserError:
            filters.mistakes[name] = "Write 2h, 7 days, yesterday, 2027-01-31 or 2027-01-31 14:00."
    if len(times) == 2 and times["since"] > times["until"]:
        filters.mistakes["until"] = "This is before Since, so nothing could match."
    for name in typed.keys() & CHOICES.keys():
        word, choices = "_".join(typed[name].lower().split()), CHOICES[name]
        is_prefix = name not in ("only", "span") and word.endswith("*")
        if word in choices or (is_prefix and any(each.startswith(word[:-1]) for each in choices)):
            filters.values[name] = word
        else:
            nearest = get_close_matches(word[:100], choices, cutoff=0)
            filters.mistakes[name] = f"Unknown. The nearest: {', '.join(nearest)}."
    for name in typed.keys() & PAGING.keys():
        try:
            as_struct({name: typed[name]}, Paging)
        except Refused:
            filters.mistakes[name] = PAGING[name]
    return filters
