"""Folders and buckets behind one interface. Nothing here knows what is kept in them."""

import os
from pathlib import Path

from tiercel.spec.urls import checked_url, is_url
from tiercel.storage.bucket import InBucket
from tiercel.storage.local import OnDisk
from tiercel.storage.place import File, Place

__all__ = ["File", "Located", "OnDisk", "Place", "locate"]

Located = Place | str | os.PathLike[str]


def locate(name: Located) -> Place:
    """Give the `Place` for a path or a bucket's URL. A relative path starts at the working folder."""
    if isinstance(name, Place):
        return name
    text = os.fspath(name)
    if is_url(text):
        return InBucket(checked_url(text))
    return OnDisk(str(Path(text).absolute()))
