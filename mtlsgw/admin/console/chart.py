"""The geometry of the chart of decisions over time. The template draws it as SVG."""

from dataclasses import dataclass
from itertools import count

from mtlsgw.protocol.messages import Json

HEIGHT = 100
THINNEST = 1.5  # One refusal among a million calls must still show.
LABELS = 4


@dataclass(frozen=True)
class Bar:
    """One step of time, with its allowed and refused parts."""

    start: int
    end: int
    allowed: int
    refused: int
    allowed_height: float
    refused_height: float


@dataclass(frozen=True)
class Chart:
    """The bars, and the labels of both axes."""

    bars: list[Bar]
    top: int  # The count at full height.
    labels: list[int]  # Times, evenly spaced from the left edge.
    allowed: int
    refused: int


def draw(counts: Json) -> Chart:
    steps = counts["steps"]
    top = round_above(max(each["allowed"] + each["refused"] for each in steps))
    return Chart(
        bars=[_bar(each, counts["step"], top) for each in steps],
        top=top,
        labels=[each["time"] for each in steps[:: len(steps) // LABELS]],
        allowed=sum(each["allowed"] for each in steps),
        refused=sum(each["refused"] for each in steps),
    )


def round_above(number: int) -> int:
    """A round number whose half is whole too."""
    rounds = (digit * 10**power for power in count() for digit in (2, 3, 4, 6, 8, 10, 15))
    return int(next(each for each in rounds if each >= number and each % 2 == 0))


def _bar(step: Json, seconds: int, top: int) -> Bar:
    start, allowed, refused = step["time"], step["allowed"], step["refused"]
    lower, upper = _height(allowed, top), _height(refused, top)
    excess = max(lower + upper - HEIGHT, 0)  # The thin part takes its room from the thick.
    lower, upper = (lower - excess, upper) if lower > upper else (lower, upper - excess)
    return Bar(start, start + seconds, allowed, refused, lower, upper)


def _height(number: int, top: int) -> float:
    return max(number * HEIGHT / top, THINNEST) if number else 0
