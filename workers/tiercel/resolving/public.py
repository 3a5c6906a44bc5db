"""The `JobSpec` that users import from `tiercel`."""

from collections.abc import Iterator
from typing import Any

from tiercel.errors import Problem
from tiercel.resolving.pretrained import with_init_from
from tiercel.spec import job
from tiercel.spec.section import rule


class JobSpec(job.JobSpec):
    """Everything that decides a job's result. docs/spec.md describes the keys.

    Sizes that are left out are read from `model.init_from`, and blocks and the optimizer must be installed.
    Nothing else is looked up.
    """

    @classmethod
    def expand(cls, raw: Any) -> Any:
        return with_init_from(raw)

    @rule
    def _blocks_are_installed(self) -> Iterator[Problem]:
        return self.model.check_installed(by_trial=False)

    @rule
    def _the_optimizer_is_installed(self) -> Iterator[Problem]:
        yield from self.optimizer.kind.check_installed(by_trial=False)
