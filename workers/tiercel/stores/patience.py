"""Which of a store's errors pass, and how long to wait for that."""

import errno
import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")

_OUTAGES = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.EHOSTDOWN)
_PASSING = (*_OUTAGES, errno.EKEYEXPIRED, errno.EMFILE, errno.ENFILE)  # the last two: no file descriptor is free
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 5.0
_BRIEF_S, _LONG_S = 10.0, 300.0
_BRIEF_SILENCE_S, _LONG_SILENCE_S = 5.0, 30.0
_patience_s = _BRIEF_S


def outlast_outages() -> None:
    """Retry for minutes from now on, in a process that trains or exports. Any other has someone waiting for it."""
    global _patience_s
    _patience_s = _LONG_S


def silence_timeout_s() -> float:
    """Give the time without a reply after which a request is given up, and tried again."""
    return _LONG_SILENCE_S if _patience_s == _LONG_S else _BRIEF_SILENCE_S


def may_pass(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _PASSING


def is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def patient(request: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT]:
    """For a request that is harmless to repeat."""

    @wraps(request)
    def repeated(*arguments: Arguments.args, **options: Arguments.kwargs) -> ResultT:
        waited_s, pause = 0.0, _FIRST_PAUSE_S
        while True:
            started = time.monotonic()
            try:
                return request(*arguments, **options)
            except OSError as error:
                # A long transfer that fails near its end has not been waiting all that time.
                waited_s += min(time.monotonic() - started, silence_timeout_s()) + pause
                if not may_pass(error) or waited_s > _patience_s:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    return repeated
