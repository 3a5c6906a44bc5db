"""Which jobs start, wait or make way. Ray would accept them all, and let the ones that do not fit wait unseen."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tiercel.spec.capacity import Capacity, Demand
from tiercel_service.jobs.lifecycle import State


class Claim(NamedTuple):
    job: str
    priority: int
    demand: Demand
    state: State  # queued, or on the cluster
    held: int  # workers


class Decisions(NamedTuple):
    start: list[str]
    wait: dict[str, str]  # why
    preempt: dict[str, str]  # for which job
    workers: dict[str, int]  # that each job which has a place may use


class _Pool:
    def __init__(self, capacity: Capacity) -> None:
        # Nodes without GPUs first, so that CPU jobs leave the others' CPUs alone.
        self._nodes = sorted((dict(node) for node in capacity.at_most), key=lambda node: node.get("GPU", 0))

    def room(self, demand: Demand) -> int:
        return sum(map(demand.fitting, self._nodes))

    def take(self, demand: Demand, count: int) -> None:
        for node in self._nodes:
            if taken := min(count, demand.fitting(node)):
                node["CPU"] -= taken * demand.cpus
                node["GPU"] = node.get("GPU", 0) - taken * (demand.accelerator == "gpu")
                count -= taken


def place(claims: Sequence[Claim], capacity: Capacity) -> Decisions:
    """`claims` come by priority, then age.

    Places go down that order, each job with its fewest workers, and no queued job overtakes one that waits. A running
    job whose place has gone to a higher priority makes way. What is left goes to the elastic jobs.
    """
    settle, why_never = cache(capacity.settle), cache(capacity.why_never)
    planned, free = _Pool(capacity), _Pool(capacity)
    for claim in claims:
        if claim.state is not State.QUEUED:
            free.take(settle(claim.demand), claim.held)

    decisions = Decisions([], {}, {}, {})
    is_blocked, entitled = False, None  # the latter has a place that is still in use
    for job, _, demand, state, _ in sorted(claims, key=lambda claim: (-claim.priority, claim.state is State.QUEUED)):
        demand = settle(demand)
        if state is State.STOPPING:
            continue
        if state is not State.QUEUED:
            if entitled and planned.room(demand) < demand.fewest:
                decisions.preempt[job] = entitled
                continue
        elif never := why_never(demand):
            decisions.wait[job] = f"{never}; cancel it, or pause it and resume it with other `workers`"
            continue
        elif is_blocked:
            decisions.wait[job] = "waiting behind a job with a higher priority or an earlier submission"
            continue
        elif planned.room(demand) < demand.fewest:
            decisions.wait[job], is_blocked = f"waiting for room for {demand.describe(demand.fewest)}", True
            continue
        elif free.room(demand) < demand.fewest:
            decisions.wait[job], is_blocked, entitled = "waiting for other jobs to save and make way", True, job
        else:
            decisions.start.append(job)
            free.take(demand, demand.fewest)
        planned.take(demand, demand.fewest)
        decisions.workers[job] = demand.fewest

    for claim in (claim for claim in claims if claim.job in decisions.workers):
        demand = settle(claim.demand)
        decisions.workers[claim.job] = demand.within(demand.fewest + planned.room(demand))
        planned.take(demand, decisions.workers[claim.job] - demand.fewest)
    return decisions
