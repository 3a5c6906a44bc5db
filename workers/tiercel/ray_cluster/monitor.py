"""The cluster monitor: it reports a Ray cluster's state to a service, and requests nodes for it.

Ray offers neither over HTTP, so this runs as a Ray job. Its argument is the gangs to request, and it prints a report
whenever the state has changed.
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
# Resources that pass between our jobs seem for a moment to be someone else's, so `taken` is a minimum over polls.
_DEBOUNCE_POLLS = 3
_COUNTED = ("CPU", "GPU")


class Report(NamedTuple):
    """The cluster's state, as the monitor prints it. `nodes`, `free` and `taken` have an entry for each node."""

    nodes: list[dict[str, float]]  # without those that are being drained
    free: list[dict[str, float]]
    taken: list[dict[str, float]]  # by other people's jobs
    replies: dict[Gang, Reply]
    has_autoscaler: bool
    has_engine: bool  # Transformer Engine is installed
    head_is_draining: bool

    def as_line(self) -> str:
        """Serialize the report as one marked line of JSON."""
        return _MARKER + json.dumps({**self._asdict(), "replies": list(self.replies.items())}, sort_keys=True)

    @classmethod
    def newest_in(cls, output: str) -> Self | None:
        """Parse the last complete report in a monitor's output, if there is one."""
        whole_lines = output.split("\n")[:-1]
        line = next((line for line in reversed(whole_lines) if line.startswith(_MARKER)), None)
        if not line:
            return None
        found = json.loads(line.removeprefix(_MARKER))
        replies = {Gang(*gang): Reply(Answer(*answer), room) for gang, (answer, room) in found["replies"]}
        return cls(**{**found, "replies": replies})


def as_argument(gangs: Mapping[Gang, int]) -> str:
    """Serialize the copies wanted of each gang as the monitor's command-line argument."""
    return json.dumps(sorted(gangs.items()))


def _taken_by_others(node: Node, owner: str) -> dict[str, float]:
    """Give the CPUs and GPUs in use on a node that no placement group of this service holds."""
    ours = [held for group, held in node.held.items() if submitted_with(group).get(OWNER) == owner]
    in_use = {name: node.total.get(name, 0) - node.free.get(name, 0) for name in _COUNTED}
    return {name: max(0, round(used - sum(held.get(name, 0) for held in ours), 4)) for name, used in in_use.items()}


def _monitor(gangs: Mapping[Gang, int]) -> None:
    """Request the gangs and print reports, until the monitor's lifetime is over or the head drains."""
    import ray

    ray.init(logging_level=logging.WARNING, log_to_driver=False)
    owner = job_metadata(ray.get_runtime_context().get_job_id())[OWNER]
    has_engine = engine_is_installed()
    observer = Observer()
    requests = NodeRequests()
    printed = None
    polls: deque[dict[str, dict[str, float]]] = deque(maxlen=_DEBOUNCE_POLLS)  # what others have taken, by node
    ends_at = time.monotonic() + LIFETIME_S
    while time.monotonic() < ends_at:
        view = observer.look()
        polls.append({node.id: _taken_by_others(node, owner) for node in view.staying})
        report = Report(
            nodes=[node.total for node in view.staying],
            free=[{name: node.free.get(name, 0) for name in _COUNTED} for node in view.staying],
            taken=[
                {name: min(poll[node.id][name] for poll in polls if node.id in poll) for name in _COUNTED}
                for node in view.staying
            ],
            replies=requests.update(gangs, view),
            has_autoscaler=view.has_autoscaler,
            has_engine=has_engine,
            head_is_draining=any(node.is_head and node.is_draining for node in view.nodes),
        )
        if report != printed and (len(polls) == _DEBOUNCE_POLLS or report.head_is_draining):
            print(report.as_line(), flush=True)
            printed = report
        if report.head_is_draining:  # a draining node ends only once nothing runs on it
            return
        time.sleep(_POLL_S)


if __name__ == "__main__":
    _monitor({Gang(*gang): copies for gang, copies in json.loads(sys.argv[1])})
