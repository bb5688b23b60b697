"""What a trial raises when a check fails."""

import contextlib
from collections.abc import Iterator

from placeops.registry import reason_of

from ..compare import Deviation


class Fault(Exception):  # noqa: N818 - a finding, not an error of ours
    def __init__(self, check: str, message: str, worst: Deviation | None = None) -> None:
        super().__init__(message)
        self.check, self.worst = check, worst


@contextlib.contextmanager
def reporting(check: str, prefix: str) -> Iterator[None]:
    """Turns an exception in the block into a Fault of this check."""
    try:
        yield
    except Fault:
        raise
    except (Exception, SystemExit) as error:
        raise Fault(check, prefix + reason_of(error)) from error
