"""One start of a job's workers."""

from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from tiercel.checkpoints.format import Checkpoint
from tiercel.data.validation import ValidationInputs
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import PreparedData
from tiercel.spec.job import JobSpec
from tiercel.spec.phase_schedule import Phase

START_ALLOWANCE_S = 1800  # importing, building, loading and compiling are slow and silent
_LONGEST_TIMEOUT_S = 20 * 86_400  # gloo counts milliseconds in 31 bits


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Attempt:
    spec: JobSpec  # resolved
    data: PreparedData
    folder: RunFolder
    number: int
    workers: int
    driver: Address
    resumes: Checkpoint | None = None
    stop_at: int | None = None
    rolls_back_after: int | None = (
        None  # the step after which a spike may be rolled back; a branch's parent has the rest
    )
    initial_weights: str | None = None  # the folder of `model.init_from`, while there is no checkpoint
    validation_inputs: ValidationInputs = ValidationInputs()  # noqa: RUF009 - immutable

    @property
    def from_step(self) -> int:
        return self.resumes.step if self.resumes else 0

    @property
    def phase(self) -> Phase:
        """The one that it trains, and does not go beyond."""
        return self.spec.phase_schedule.at(self.from_step + 1)

    @property
    def peer_timeout(self) -> timedelta:
        """For whatever waits for a worker. It is longer than the driver waits, which can name the one that hangs."""
        return timedelta(seconds=min(self.spec.train.stall_timeout_s, _LONGEST_TIMEOUT_S) + START_ALLOWANCE_S)
