"""The shapes of queries and answers. A query parameter that no route knows is refused."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from tiercel_service.jobs.lifecycle import State

Cursor = Annotated[int, Field(ge=0, lt=2**63)]


class Job(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str | None
    state: State
    reason: str | None
    attempt: int
    spec: dict[str, Any]
    step: int
    total_steps: int
    consumed_samples: int
    global_batch_size: int | None
    created_at: float
    started_at: float | None
    finished_at: float | None
    owner: str
    parent: str | None = None


class JobPage(BaseModel):
    jobs: list[Job]
    next: str | None


class MetricsPage(BaseModel):
    metrics: list[dict[str, Any]]
    next: str | None


class JobsQuery(BaseModel, extra="forbid"):
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    after: Cursor | None = None
    state: State | None = None
    name: str | None = None


class MetricsQuery(BaseModel, extra="forbid"):
    limit: Annotated[int, Field(ge=1, le=100_000)] = 1000
    after: Cursor = 0
    attempt: Annotated[int, Field(ge=1, lt=2**31)] | None = None


class StepsQuery(BaseModel, extra="forbid"):
    from_step: Annotated[int, Field(ge=1)] = 1
    to_step: Annotated[int, Field(ge=1)] | None = None


class Resume(BaseModel, extra="forbid"):
    overrides: Annotated[dict[str, Any], Field(examples=[{"workers": {"count": 16}}, {"workers.count": 16}])] = {}


class Checkpoint(BaseModel):
    step: int
    consumed_samples: int
    bytes: int
    time: float
    path: str


class Checkpoints(BaseModel):
    checkpoints: list[Checkpoint]
