"""What the scheduler knows of a cluster."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

from tiercel.ray_cluster.capacity import Answer, Capacity, Gang
from tiercel_service.cluster.ray_jobs import RayJobs

STARTING = "Ray is starting"


class ClusterUnusable(RuntimeError):
    """The message says why, and what an operator can do."""


class ClusterState(NamedTuple):
    capacity: Capacity
    has_engine: bool
    answers: Mapping[Gang, Answer] = MappingProxyType({})  # to the requests for nodes, where there is one yet


class Ray(Protocol):
    jobs: RayJobs
    ends_with_service: bool

    def cluster_state(self, gangs: Mapping[Gang, int]) -> ClusterState:
        """It also asks the autoscaler for so many of each gang. Raises ClusterUnusable, or an httpx error."""

    def is_alive(self) -> bool: ...

    def stop(self) -> None: ...
