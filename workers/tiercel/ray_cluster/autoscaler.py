"""Asks an autoscaler for nodes without keeping them: each request is a placement group that goes once it is placed.

Ray's `request_resources` would overwrite other people's requests, and outlive a process that is killed.
"""

import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tiercel.ray_cluster.capacity import Answer, Gang
from tiercel.ray_cluster.state import Node, View, submitted_with

ONLY_ASKS = "tiercel_only_asks"  # a key in the metadata of a Ray job whose placement groups are all requests
_MOST_COPIES = 256  # of one gang at a time; the autoscaler is shown only 1,000 groups
_AFTER_A_GRANT_S = 2  # in which whoever the room is for can take it
# While a refused request stands, each round puts a line into everyone's job logs. So the pause doubles.
_AFTER_A_REFUSAL_S, _LONGEST_PAUSE_S = 30, 300
_BEST_FIRST = ("coming", "failing", "asked", "refused")


class Reply(NamedTuple):
    answer: Answer
    free_room: int  # for the gang's workers, when it was given

    def holds(self, free_room: int) -> bool:
        """A refusal says nothing about a cluster that has more room now."""
        return self.answer.kind != "refused" or free_room <= self.free_room


@dataclass
class _Request:
    groups: list[Any] = field(default_factory=list)
    reply: Reply | None = None
    paused_until: float = 0.0
    pause_s: float = _AFTER_A_REFUSAL_S


class NodeRequests:
    def __init__(self) -> None:
        self._requests: dict[Gang, _Request] = {}
        self._made: deque[str] = deque(maxlen=4 * _MOST_COPIES)  # a view may still show a group that has been removed

    def is_request(self, group: str) -> bool:
        return group in self._made or ONLY_ASKS in submitted_with(group)

    def free_room(self, gang: Gang, view: View) -> int:
        """With what requests hold, since they give it up at once."""
        return sum(self.room_by_node(gang, view).values())

    def room_by_node(self, gang: Gang, view: View) -> dict[str, int]:
        return {node.id: room for node in view.staying if (room := gang.fitting(self._free_on(node)))}

    def _free_on(self, node: Node) -> Counter[str]:
        free: Counter[str] = Counter()
        for amounts in (node.free, *(held for group, held in node.held.items() if self.is_request(group))):
            free.update(amounts)
        return free

    def update(self, wanted: Mapping[Gang, int], view: View) -> dict[Gang, Reply]:
        """Ask for so many of each gang and for no other. Gives the newest replies."""
        for gang in wanted.keys() | self._requests.keys():
            request, copies = self._requests.setdefault(gang, _Request()), min(wanted.get(gang, 0), _MOST_COPIES)
            _follow(request, gang, copies, view, self.free_room(gang, view))
            self._made.extend({group.id.hex() for group in request.groups}.difference(self._made))
        self._requests = {gang: request for gang, request in self._requests.items() if wanted.get(gang)}
        return {gang: request.reply for gang, request in self._requests.items() if request.reply}


def _follow(request: _Request, gang: Gang, copies: int, view: View, room: int) -> None:
    import ray

    now, placed = time.monotonic(), {group for node in view.nodes for group in node.held}
    if request.reply and not request.reply.holds(room):
        request.reply, request.paused_until, request.pause_s = None, 0.0, _AFTER_A_REFUSAL_S
    answers = [view.waiting[group.id.hex()] for group in request.groups if group.id.hex() in view.waiting]
    if answers and (best := min(answers, key=lambda answer: _BEST_FIRST.index(answer.kind))).kind != "asked":
        request.reply = Reply(best, room)

    standing: list[Any] = []
    for group in request.groups:
        answer = view.waiting.get(group.id.hex())
        if group.id.hex() in placed:
            request.paused_until = now + _AFTER_A_GRANT_S
        elif answer and answer.kind == "refused":
            if now >= request.paused_until:
                request.paused_until = now + request.pause_s
                request.pause_s = min(2 * request.pause_s, _LONGEST_PAUSE_S)
        elif len(standing) < copies:
            standing.append(group)
            continue
        ray.util.remove_placement_group(group)
    if request.reply and request.reply.answer.kind == "refused":
        copies = min(copies, 1)  # enough to learn whether that has changed
    if now >= request.paused_until:
        standing += [ray.util.placement_group([gang.each] * gang.workers) for _ in range(copies - len(standing))]
    request.groups = standing
