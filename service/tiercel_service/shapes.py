"""The types of what the client returns. docs/api.md explains the keys."""

from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

Record = dict[str, Any]
JobState = Literal["queued", "starting", "running", "stopping", "paused", "succeeded", "failed", "cancelled"]
RoleName = Literal["admin", "user", "viewer"]

FINISHED = ("succeeded", "failed", "cancelled")
EXPORT_FAILED = b"the export has failed: "  # with the reason, it ends a download that had already begun


class Job(TypedDict):
    id: str
    name: str | None
    state: JobState
    reason: str | None
    attempt: int
    spec: Record
    step: int
    total_steps: int
    consumed_samples: int
    global_batch_size: int | None
    loss: float | None
    tokens_per_second: float | None
    created_at: float
    started_at: float | None
    finished_at: float | None
    owner: str
    parent: str | None
    parent_step: int | None
    val_loss: float | None
    sweep: str | None
    held_by: str | None
    workers: int
    worker_hours: float
    seconds_left: float | None
    stepped_at: float | None
    warnings: list[str]


class Sweep(TypedDict):
    id: str
    owner: str
    created_at: float
    parent: str | None
    parent_step: int | None
    grid: dict[str, list[Any]]
    warnings: list[str]
    jobs: list[Job]
    points: dict[str, Record]
    ranking: Record | None
    why_unranked: str | None


class Metrics(TypedDict):
    step: int
    attempt: int
    time: float
    workers: int
    global_batch_size: int
    consumed_samples: int
    consumed_tokens: int
    loss: float | None
    loss_tokens: NotRequired[int]
    lr: float
    grad_norm: float | None
    skipped: bool
    phase: NotRequired[str | int]  # not in the first release's records
    data_hash: str
    tokens_per_second: float
    mfu: float | None
    peak_memory_bytes: int
    loss_scale: NotRequired[float]
    val_loss: NotRequired[float | None]
    val_set: NotRequired[str]
    val_loss_by_source: NotRequired[dict[str, float | None]]
    val_bits_per_byte: NotRequired[float | None]
    task_accuracy: NotRequired[dict[str, float | None]]
    moe_aux_loss: NotRequired[float | None]
    moe_z_loss: NotRequired[float | None]
    moe_drop_rate: NotRequired[float]
    moe_expert_load: NotRequired[list[list[float]]]


class Checkpoint(TypedDict):
    step: int
    consumed_samples: int
    bytes: int
    time: float
    path: str
    pinned: bool
    reasons: list[str]


class Token(TypedDict):
    id: str
    user: str
    role: RoleName
    created_at: float
    revoked_at: float | None
    token: NotRequired[str]  # only when it is made
    jobs: NotRequired[list[Job]]  # only when it is revoked


class Event(NamedTuple):
    id: str
    kind: str
    data: Record
