"""The exception for invalid input, and formatting helpers for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_NAMES = 20


class InputError(ValueError):
    """Invalid input or config. The message names the file, the key or row, the cause and the fix."""


def format_name_list(names: Iterable[object], limit: int = MAX_LISTED_NAMES) -> str:
    """Format at most `limit` names, as in `'a', 'b' and 3 more`."""
    quoted_names = [repr(str(name)) for name in names]
    if not quoted_names:
        return "nothing"
    omitted_count = len(quoted_names) - limit
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(quoted_names[:limit]) + suffix


def suggest_names(name: str, valid_names: Iterable[object]) -> str:
    """Format a hint for an unknown `name`: its closest matches, then the list of `valid_names`."""
    candidates = [str(valid_name) for valid_name in valid_names]
    candidate_by_key = {candidate.casefold(): candidate for candidate in candidates}
    matches = [repr(candidate_by_key[key]) for key in get_close_matches(name.casefold(), candidate_by_key)]
    question = f"Did you mean {' or '.join(matches)}? " if matches else ""
    return f"{question}Found: {format_name_list(candidates)}."
