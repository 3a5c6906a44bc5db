"""An entry of `trackers`."""

import hashlib
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from tiercel.errors import Problem, problem
from tiercel.spec.section import Section, Text, rule

_NOT_IN_WANDB = "/\\#?%:"


class TrackerSpec(Section):
    """An experiment tracker's project, to which the job's metrics are sent."""

    kind: Literal["mlflow", "wandb"]
    project: Annotated[Text, Field(min_length=1, max_length=128)]

    @property
    def key(self) -> str:
        """Give a short name for this tracker and project that is safe in a file name."""
        return f"{self.kind}-{hashlib.sha256(self.project.encode()).hexdigest()[:12]}"

    @rule
    def _wandb_takes_the_name(self) -> Iterator[Problem]:
        if self.kind == "wandb" and set(self.project) & set(_NOT_IN_WANDB):
            yield problem("project", f"W&B takes none of {' '.join(_NOT_IN_WANDB)} in it; a team goes in WANDB_ENTITY")
