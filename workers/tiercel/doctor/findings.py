"""A check, and what came of it."""

import traceback
from collections.abc import Callable
from typing import NamedTuple

from tiercel.errors import as_failure, is_unexplained


class Finding(NamedTuple):
    check: str
    device: str
    precision: str
    passed: bool
    detail: str


class Check(NamedTuple):
    name: str
    device: str
    precision: str
    measure: Callable[[], float]  # gives an error
    limit: float

    def examine(self) -> Finding:
        try:
            error = self.measure()
        except Exception as failure:  # a check that crashes is a finding, and the others still run
            if is_unexplained(failure):
                traceback.print_exc()
            return Finding(self.name, self.device, self.precision, False, str(as_failure(failure)))
        detail = f"error {error:.1e}, limit {self.limit:.0e}"
        return Finding(self.name, self.device, self.precision, error <= self.limit, detail)
