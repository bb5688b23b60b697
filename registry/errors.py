"""The errors that placeops raises, and helpers that keep their messages short and useful."""

import reprlib
from collections.abc import Iterable
from typing import Any

from .sizes import printing_symbols
from .state import delay_fork

_MOST_LISTED = 20


class PlaceopsError(Exception):
    """Base of every error that placeops raises."""


class InvalidArgumentError(PlaceopsError, ValueError):
    """The call or registration is wrong on every device."""


class NotFoundError(PlaceopsError, LookupError):
    """An op, place or kernel is not registered."""


class BackendUnavailableError(PlaceopsError, RuntimeError):
    """A known device cannot be used on this machine."""


class OutOfMemoryError(PlaceopsError, MemoryError):
    """A device could not allocate what a call needs."""


class KernelError(PlaceopsError):
    """A kernel broke its contract."""


class FallbackWarning(UserWarning):
    """An op runs on a slower path than the one that was asked for."""


def require(condition: object, message: str) -> None:
    """Refuse the arguments unless `condition` holds. The dispatcher adds the op's name."""
    if not condition:
        raise InvalidArgumentError(message)


def one_line(text: object, limit: int = 300) -> str:
    line = " ".join(str(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


class _Brief(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        """Shows an array's dtype and shape. Its repr is slow, and would copy it from its device."""
        if hasattr(type(x), "__dlpack__") and len(getattr(x, "shape", ())):
            return f"<{x.dtype}{list(x.shape)}>"
        return super().repr_instance(x, level)


def brief(value: object) -> str:
    """A repr that fits inside one line of a message, however large the value."""
    with printing_symbols():  # a message that is never shown must not fix a size
        return one_line(_Brief().repr(value), 80)


def reason_of(error: BaseException) -> str:
    """Another library's exception as one line; ours need no type in front."""
    prefix = "" if isinstance(error, PlaceopsError) else f"{type(error).__name__}: "
    return one_line(f"{prefix}{error}", 500)


def listed(names: Iterable[object], most: int = _MOST_LISTED) -> str:
    """The names with commas between them. Those past the first `most` are only counted."""
    words = list(map(str, names))
    rest = f", and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest or "none"


def suggestion(name: object, known: Iterable[str], most: int = 1) -> str:
    """A closing line that gives the nearest known names, or nothing."""
    with delay_fork():
        import difflib

    by_lowercase = {candidate.lower(): candidate for candidate in reversed(list(known))}
    nearest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=most)
    choices = " or ".join(repr(by_lowercase[each]) for each in nearest)
    return f"\nDid you mean {choices}?" if nearest else ""


def unknown_name(kind: str, name: object, known: Iterable[str], listed_by: str = "") -> str:
    """A message for a name that is not in `known`. `listed_by` says what shows a long list."""
    names = list(known)
    is_long = len(names) > _MOST_LISTED
    if is_long and listed_by:
        choices = f"All {len(names)} are listed by {listed_by}."
    else:
        choices = f"Known: {listed(names)}."
    return f"unknown {kind} {brief(name)}.\n{choices}{suggestion(name, names, 3 if is_long else 1)}"
