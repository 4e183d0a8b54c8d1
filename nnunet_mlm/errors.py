"""The exception for invalid user input, and helpers that format error messages."""

import errno
from collections.abc import Callable, Collection, Iterable

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(Exception):
    """Invalid user input. The message names the file, the cause and the fix."""


def map_collecting_errors[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Like `map`, but raise one `InputError` that lists every invalid item, so that users can fix all at once."""
    results, messages = [], []
    for item in items:
        try:
            results.append(function(item))
        except InputError as error:
            messages.append(str(error))
    if messages:
        raise InputError("\n".join(messages))
    return results


def format_error(error: BaseException) -> str:
    """Return the console message for `error`, with a fix appended if the disk is full."""
    is_disk_full = getattr(error, "errno", None) in DISK_FULL_ERRORS
    return f"error: {error}" + (". Free some space, and resume the run." if is_disk_full else "")


def format_list(items: Collection[object], max_count: int = 12) -> str:
    """Join the first `max_count` items, and count the rest."""
    text = ", ".join(map(str, list(items)[:max_count]))
    return f"{text} and {len(items) - max_count} more" if len(items) > max_count else text
