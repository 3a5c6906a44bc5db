"""Exponential backoff, for retries that are spread over the scheduler's ticks and so must not sleep."""

from typing import NamedTuple


class Backoff(NamedTuple):
    """A pause that doubles with each failure, up to a limit."""

    first_s: float
    longest_s: float

    def pause_s(self, failures: int) -> float:
        """Return the pause after a failure that follows that many earlier ones."""
        return min(self.first_s * 2 ** min(failures, 10), self.longest_s)
