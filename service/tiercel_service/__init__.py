"""Tiercel's control plane, command line and client."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiercel_service.client import Client

__all__ = ["Client"]


def __getattr__(name: str) -> Any:
    # On first use, so that `tiercel train --no-ray` runs where httpx is not installed.
    if name != "Client":
        raise AttributeError(f"module 'tiercel_service' has no attribute {name!r}")
    from tiercel_service.client import Client

    return Client
