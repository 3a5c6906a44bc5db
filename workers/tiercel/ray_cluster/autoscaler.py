"""Asks an autoscaler for nodes without keeping them: a request is a placement group, removed once it is placed.

Ray's `request_resources` would overwrite other people's requests, and outlive a process that is killed.
"""

import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tiercel.ray_cluster.capacity import Answer, Gang
from tiercel.ray_cluster.state import ClusterSnapshot, Node, submitted_with

REQUESTS_ONLY = "tiercel_only_asks"  # a key in the metadata of a Ray job whose placement groups are all requests
_MAX_COPIES = 256  # of one gang at a time; the autoscaler is shown only 1,000 groups
_PAUSE_AFTER_GRANT_S = 2  # in which the job that the resources are for can take them
# While a refused request is pending, each round of the autoscaler puts a line into everyone's job logs. So retries
# back off exponentially.
_FIRST_BACKOFF_S = 30
_MAX_BACKOFF_S = 300
_BEST_FIRST = ("coming", "failing", "asked", "refused")


class Reply(NamedTuple):
    """The autoscaler's answer about a gang, with the free capacity that it was based on."""

    answer: Answer
    free_room: int  # how many of the gang's workers fitted when it was given

    def holds(self, free_room: int) -> bool:
        """Tell whether the answer still applies. A refusal says nothing about a cluster that has more room since."""
        return self.answer.kind != "refused" or free_room <= self.free_room


@dataclass
class _Request:
    """The pending placement groups of one gang, and the state of its retries."""

    groups: list[Any] = field(default_factory=list)
    reply: Reply | None = None
    paused_until: float = 0.0
    backoff_s: float = _FIRST_BACKOFF_S


class NodeRequests:
    """Keeps this Ray job's requests for nodes in line with the gangs that it wants."""

    def __init__(self) -> None:
        self._requests: dict[Gang, _Request] = {}
        self._made: deque[str] = deque(maxlen=4 * _MAX_COPIES)  # a view may still show a group that has been removed

    def is_request(self, group: str) -> bool:
        """Tell whether a placement group is only a request for nodes, of this Ray job or of a cluster monitor."""
        return group in self._made or REQUESTS_ONLY in submitted_with(group)

    def free_room(self, gang: Gang, view: ClusterSnapshot) -> int:
        """Count the gang's workers that fit now. What requests hold counts as free, since they release it at once."""
        return sum(self.room_by_node(gang, view).values())

    def room_by_node(self, gang: Gang, view: ClusterSnapshot) -> dict[str, int]:
        """Count the gang's workers that fit now on each node. Full and draining nodes are left out."""
        rooms = {node.id: gang.workers_that_fit(self._free_on(node)) for node in view.staying}
        return {node: room for node, room in rooms.items() if room}

    def _free_on(self, node: Node) -> Counter[str]:
        free: Counter[str] = Counter()
        free.update(node.free)
        for group, held in node.held.items():
            if self.is_request(group):
                free.update(held)
        return free

    def update(self, wanted: Mapping[Gang, int], view: ClusterSnapshot) -> dict[Gang, Reply]:
        """Request that many copies of each gang, withdraw all other requests, and give the newest replies."""
        for gang in wanted.keys() | self._requests.keys():
            request = self._requests.setdefault(gang, _Request())
            copies = min(wanted.get(gang, 0), _MAX_COPIES)
            _reconcile(request, gang, copies, view, self.free_room(gang, view))
            self._made.extend({group.id.hex() for group in request.groups}.difference(self._made))
        self._requests = {gang: request for gang, request in self._requests.items() if wanted.get(gang)}
        return {gang: request.reply for gang, request in self._requests.items() if request.reply}


def _reconcile(request: _Request, gang: Gang, copies: int, view: ClusterSnapshot, room: int) -> None:
    """Record the autoscaler's answer, remove groups that are placed, refused or surplus, and create missing ones."""
    import ray

    now = time.monotonic()
    placed = {group for node in view.nodes for group in node.held}
    if request.reply and not request.reply.holds(room):
        request.reply = None
        request.paused_until = 0.0
        request.backoff_s = _FIRST_BACKOFF_S
    answers = [view.waiting[group.id.hex()] for group in request.groups if group.id.hex() in view.waiting]
    if answers:
        best = min(answers, key=lambda answer: _BEST_FIRST.index(answer.kind))
        if best.kind != "asked":
            request.reply = Reply(best, room)

    pending: list[Any] = []
    for group in request.groups:
        answer = view.waiting.get(group.id.hex())
        if group.id.hex() in placed:
            request.paused_until = now + _PAUSE_AFTER_GRANT_S
        elif answer and answer.kind == "refused":
            if now >= request.paused_until:
                request.paused_until = now + request.backoff_s
                request.backoff_s = min(2 * request.backoff_s, _MAX_BACKOFF_S)
        elif len(pending) < copies:
            pending.append(group)
            continue
        ray.util.remove_placement_group(group)
    if request.reply and request.reply.answer.kind == "refused":
        copies = min(copies, 1)  # enough to learn whether that has changed
    if now >= request.paused_until:
        pending += [ray.util.placement_group([gang.each] * gang.workers) for _ in range(copies - len(pending))]
    request.groups = pending
