"""Regular expressions that match in linear time."""

from functools import cache
from typing import Any

from mtlsgw.policy.values import quoted


@cache
def compile_pattern(pattern: str) -> Any:
    """Compile with RE2, which matches in linear time. Raises ValueError for a bad pattern."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(
            f"{quoted(pattern)} is not a pattern ({error.args[0].decode(errors='replace')});"
            " look-around and back-references are not supported"
        ) from None
