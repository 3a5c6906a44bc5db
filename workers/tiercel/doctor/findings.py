"""A check, and its result."""

import traceback
from collections.abc import Callable
from typing import NamedTuple

from tiercel.errors import as_failure, is_unexplained


class Finding(NamedTuple):
    """The result of one check."""

    check: str
    device: str
    precision: str
    passed: bool
    detail: str


class Check(NamedTuple):
    """A measurement of a numerical error, and the largest error that passes."""

    name: str
    device: str
    precision: str
    measure: Callable[[], float]  # gives the error
    limit: float

    def run(self) -> Finding:
        """Run the check. An exception becomes a failed finding."""
        try:
            error = self.measure()
        except Exception as failure:  # so that the other checks still run
            if is_unexplained(failure):
                traceback.print_exc()
            return Finding(self.name, self.device, self.precision, False, str(as_failure(failure)))
        detail = f"error {error:.1e}, limit {self.limit:.0e}"
        return Finding(self.name, self.device, self.precision, error <= self.limit, detail)
