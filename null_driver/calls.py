"""What a process has asked of the null driver, and whether several ranks' collectives would have met."""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Collective(NamedTuple):
    """One call of NCCL, which may also be a send or a receive."""

    communicator: str
    size: int
    rank: int  # in the communicator
    name: str
    count: int  # of elements
    dtype: int
    detail: int  # the reduction, the root or the peer


class Log(NamedTuple):
    launches: list[str]  # a Triton kernel's name, or the kind of any other launch
    collectives: list[Collective]
    algorithms: list[str]  # NCCL_ALGO, as each communicator was set up


class Mismatch(AssertionError):
    """On a real NCCL, these ranks would hang or mix up their data."""


def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def log_to(path: Path | None) -> None:
    """Start a new log of this process's calls, or with None end it."""
    _library().null_driver_log_to(bytes(path) if path else None)


def read_log(path: Path) -> Log:
    log = Log([], [], [])
    for line in path.read_text().splitlines():
        match line.split("\t"):
            case ["launch", name]:
                log.launches.append(name)
            case ["communicator", algorithm]:
                log.algorithms.append(algorithm)
            case ["nccl", communicator, size, rank, name, *numbers]:
                log.collectives.append(Collective(communicator, int(size), int(rank), name, *map(int, numbers)))
    return log


def pinned_bytes() -> int:
    read = _library().null_driver_pinned_bytes
    read.restype = ctypes.c_size_t
    return read()


@contextmanager
def on_sync(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` whenever the host waits for the device, on the thread that waits."""
    callback = ctypes.CFUNCTYPE(None)(listener)
    _library().null_driver_on_sync(callback)
    try:
        yield
    finally:
        _library().null_driver_on_sync(None)


def check_order(ranks: Sequence[Sequence[Collective]]) -> None:
    """Raise Mismatch unless every rank's calls meet their partners'.

    Collectives must be able to run one at a time, each rank keeping to its order across all its communicators, since
    NCCL may deadlock otherwise. Sends and receives run beside them, and must pair up in order.
    """
    _check_collectives([deque(call for call in calls if call.name not in ("send", "recv")) for calls in ranks])
    _check_sends([call for calls in ranks for call in calls])


def _check_collectives(queues: list[deque[Collective]]) -> None:
    while any(queues):
        waiting: dict[str, list[deque[Collective]]] = defaultdict(list)
        for queue in filter(None, queues):
            waiting[queue[0].communicator].append(queue)
        complete = [members for members in waiting.values() if len(members) == members[0][0].size]
        if not complete:
            raise Mismatch(f"the ranks wait for each other, in {[queue[0] for queue in queues if queue]}")
        for members in complete:
            met = [queue.popleft() for queue in members]
            if len({call._replace(rank=0) for call in met}) > 1:
                raise Mismatch(f"the ranks disagree on a collective: {met}")


def _check_sends(calls: list[Collective]) -> None:
    sent, received = defaultdict(list), defaultdict(list)  # by the communicator, the sender and the receiver
    for call in calls:
        if call.name == "send":
            sent[call.communicator, call.rank, call.detail].append((call.count, call.dtype))
        elif call.name == "recv":
            received[call.communicator, call.detail, call.rank].append((call.count, call.dtype))
    for route in sent.keys() | received.keys():
        if sent[route] != received[route]:
            raise Mismatch(f"rank {route[1]} sends {sent[route]} to rank {route[2]}, which receives {received[route]}")
