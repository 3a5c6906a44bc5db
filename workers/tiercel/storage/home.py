"""The folder TIERCEL_HOME, which holds tokenized text, the database and the service's token."""

import stat
from contextlib import suppress
from pathlib import Path

# No usual umask gives a folder these bits, so an admin has set them in order to share it.
_SHARED_ON_PURPOSE = stat.S_ISGID | stat.S_IWOTH


def make_private(home: Path) -> None:
    """Create the home if it is missing, and close it to everyone but its owner, unless it is shared on purpose."""
    with suppress(OSError):  # it is another user's, or whatever writes to it will report the error
        home.mkdir(parents=True, exist_ok=True)
        mode = stat.S_IMODE(home.stat().st_mode)
        if mode != stat.S_IRWXU and not mode & _SHARED_ON_PURPOSE:
            home.chmod(mode & stat.S_IRWXU)
