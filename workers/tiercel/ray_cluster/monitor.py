"""A service's eyes on a Ray cluster, and its way to ask for nodes, neither of which Ray offers over HTTP.

It runs as a Ray job whose argument is the gangs to ask for, and prints a report whenever that has changed.
"""

import json
import logging
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, Self

from tiercel.ray_cluster.autoscaler import NodeRequests, Reply
from tiercel.ray_cluster.capacity import Answer, Gang
from tiercel.ray_cluster.state import Node, Observer, job_metadata, submitted_with
from tiercel.spec.precision import engine_is_installed

OWNER = "tiercel_service"  # the key in a Ray job's metadata that names its service
LIFETIME_S = 900  # so that the requests of a service that was killed do not stand for ever
_MARKER = "tiercel-report "
_POLL_S = 0.4
_STEADY_LOOKS = 3  # room that changes hands looks for a moment as if a stranger had it
_COUNTED = ("CPU", "GPU")


class Report(NamedTuple):
    nodes: list[dict[str, float]]  # without those that are being drained
    free: list[dict[str, float]]
    taken: list[dict[str, float]]  # by other people's jobs
    replies: dict[Gang, Reply]
    has_autoscaler: bool
    has_engine: bool
    head_is_draining: bool

    def as_line(self) -> str:
        return _MARKER + json.dumps({**self._asdict(), "replies": list(self.replies.items())}, sort_keys=True)

    @classmethod
    def newest_in(cls, output: str) -> Self | None:
        whole_lines = reversed(output.split("\n")[:-1])
        if not (line := next((line for line in whole_lines if line.startswith(_MARKER)), None)):
            return None
        found = json.loads(line.removeprefix(_MARKER))
        replies = {Gang(*gang): Reply(Answer(*answer), room) for gang, (answer, room) in found["replies"]}
        return cls(**{**found, "replies": replies})


def as_argument(gangs: Mapping[Gang, int]) -> str:
    return json.dumps(sorted(gangs.items()))


def _taken_by_others(node: Node, owner: str) -> dict[str, float]:
    ours = [held for group, held in node.held.items() if submitted_with(group).get(OWNER) == owner]
    in_use = {name: node.total.get(name, 0) - node.free.get(name, 0) for name in _COUNTED}
    return {name: max(0, round(used - sum(held.get(name, 0) for held in ours), 4)) for name, used in in_use.items()}


def _report_for(gangs: Mapping[Gang, int]) -> None:
    import ray

    ray.init(logging_level=logging.WARNING, log_to_driver=False)
    owner, has_engine = job_metadata(ray.get_runtime_context().get_job_id())[OWNER], engine_is_installed()
    observer, requests, printed = Observer(), NodeRequests(), None
    looks: deque[dict[str, dict[str, float]]] = deque(maxlen=_STEADY_LOOKS)
    ends_at = time.monotonic() + LIFETIME_S
    while time.monotonic() < ends_at:
        view = observer.look()
        looks.append({node.id: _taken_by_others(node, owner) for node in view.staying})
        report = Report(
            nodes=[node.total for node in view.staying],
            free=[{name: node.free.get(name, 0) for name in _COUNTED} for node in view.staying],
            taken=[
                {name: min(look[node.id][name] for look in looks if node.id in look) for name in _COUNTED}
                for node in view.staying
            ],
            replies=requests.update(gangs, view),
            has_autoscaler=view.has_autoscaler,
            has_engine=has_engine,
            head_is_draining=any(node.is_head and node.is_draining for node in view.nodes),
        )
        if report != printed and (len(looks) == _STEADY_LOOKS or report.head_is_draining):
            print((printed := report).as_line(), flush=True)
        if report.head_is_draining:  # which ends only once nothing runs on it
            return
        time.sleep(_POLL_S)


if __name__ == "__main__":
    _report_for({Gang(*gang): copies for gang, copies in json.loads(sys.argv[1])})
