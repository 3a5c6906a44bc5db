"""`tiercel.JobSpec`."""

from typing import Any

from tiercel.resolving.pretrained import with_init_from
from tiercel.spec import job


class JobSpec(job.JobSpec):
    """Everything that decides a job's result. docs/spec.md describes the keys.

    Sizes that are left out are read from `model.init_from`. Nothing else is looked up.
    """

    @classmethod
    def expand(cls, raw: Any) -> Any:
        return with_init_from(raw)
