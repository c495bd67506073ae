"""The exception for invalid input, and helpers that format its message."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_NAMES = 8
_MAX_LISTED_CHOICES = 20


class UserError(ValueError):
    """Invalid input. The message is one line with the location (file, line or key), the value and the fix."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return the end of an error message: the valid name that is close to `name`, or else the valid names."""
    by_casefolded = {valid_name.casefold(): valid_name for valid_name in valid_names}
    if matches := get_close_matches(name.casefold(), by_casefolded, n=1):
        return f"did you mean {by_casefolded[matches[0]]!r}?"
    if not by_casefolded:
        return "there is none to choose from"
    return f"choose from {format_list(by_casefolded.values(), _MAX_LISTED_CHOICES)}"


def format_list(names: Iterable[str], max_count: int = _MAX_LISTED_NAMES) -> str:
    """Join the first `max_count` names with commas, and count the others."""
    names = list(names)
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count:,} more" if len(names) > max_count else text


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
