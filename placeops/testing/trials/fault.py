"""What a trial raises when a check fails, or when the kernel declines a call."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

from placeops.registry import PlaceopsError, reason_of

from ..compare import Deviation

_PACKAGE = os.path.dirname(sys.modules["placeops"].__file__ or "")
_OURS = (
    contextlib.__file__,
    *(os.path.join(_PACKAGE, each, "") for each in ("testing", "registry", "libraries")),
)
_MAX_FRAMES = 12


class Fault(Exception):  # noqa: N818 - a finding, not an error of ours
    def __init__(self, check: str, message: str, worst: Deviation | None = None) -> None:
        super().__init__(message)
        self.check, self.worst = check, worst

    @property
    def traceback(self) -> str:
        """The frames of the exception behind it, without the checker's own; or nothing."""
        error = self.__cause__
        while isinstance(error, PlaceopsError) and error.__cause__:
            error = error.__cause__
        frames = traceback.extract_tb(error.__traceback__) if error else []
        theirs = [each for each in frames if not each.filename.startswith(_OURS)]
        lines = traceback.format_list(theirs[-_MAX_FRAMES:])
        return "".join(["Traceback (most recent call last):\n", *lines]).rstrip() if lines else ""


class Declined(Exception):  # noqa: N818 - no fault
    """The kernel does not support this call."""


@contextlib.contextmanager
def reporting(check: str, prefix: str) -> Iterator[None]:
    """Turns an exception in the block into a Fault of this check."""
    try:
        yield
    except Fault:
        raise
    except (Exception, SystemExit) as error:
        raise Fault(check, prefix + reason_of(error)) from error
