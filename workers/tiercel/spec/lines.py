"""Re-exports `lines_of` for the service's API."""

from tiercel.spec.documents import lines_of

__all__ = ["lines_of"]
