"""Which trials are compared, and how far apart they may be."""

from functools import partial

import torch

from tiercel.doctor.findings import Check
from tiercel.doctor.trial import Trial
from tiercel.kernels.checks import TOLERANCES

_FP8_DISTANCE = 5e-2  # of each loss from bf16's
# A resume is exact, but for these two.
_RESUME_WITH_ATOMICS = 1e-5  # in fp32, a GPU runs torch's attention, whose backward pass sums in no fixed order
_RESUME_WITH_MERGED_SCALES = 5e-3  # of Transformer Engine's delayed scales, a checkpoint keeps one for all experts
_LAYOUTS = {
    "data": {},
    "tensor": {"parallel.tensor": 2},
    "pipeline": {"parallel.pipeline": 2},
    "interleaved pipeline": {"parallel.pipeline": 2, "parallel.interleave": 2},
    "context": {"parallel.context": 2},
    "expert": {"parallel.expert": 2},
}


class TrainingChecks:
    """The checks share their runs, and none trains before it is examined."""

    def __init__(self, accelerator: str, workers: int = 1) -> None:
        self._accelerator, self._where = accelerator, f"{workers} x {accelerator}"
        self._workers = {"workers.count": workers, "workers.accelerator": accelerator}
        if workers > 2:  # each needs a micro-batch of its own, or it would add only zeros
            self._workers |= {"batch.rampup_batch_size": None, "batch.global_batch_size": 2 * workers}
        self._plain = {
            "32": self._trial(mode="32"),
            "bf16-mixed": self._trial(mode="bf16-mixed"),
            "16-mixed": self._trial(mode="16-mixed", fp16_loss_scale=256),
        }

    def _trial(self, *, compiled: bool = False, **precision: object) -> Trial:
        return Trial({**self._workers, "precision": precision, "train.compile": compiled})

    def _resume(self, trial: Trial, precision: str, limit: float = 0.0) -> Check:
        return Check("train, save, resume", self._where, precision, partial(trial.resume_error, limit), limit)

    def resume(self, mode: str) -> Check:
        has_atomics = self._accelerator == "gpu" and mode == "32"
        return self._resume(self._plain[mode], mode, _RESUME_WITH_ATOMICS if has_atomics else 0.0)

    def compiled(self) -> list[Check]:
        trial = self._trial(mode="bf16-mixed", compiled=True)
        distance = partial(trial.distance_from, self._plain["bf16-mixed"])
        return [
            Check("compiled, beside plain", self._where, "bf16-mixed", distance, TOLERANCES[torch.bfloat16]),
            self._resume(trial, "bf16-mixed, compiled"),
        ]

    def fp8(self, backend: str, recipe: str) -> list[Check]:
        trial, name = self._trial(fp8="hybrid", fp8_backend=backend, fp8_recipe=recipe), f"FP8 {backend} {recipe}"
        distance = partial(trial.distance_from, self._plain["bf16-mixed"])
        merges_scales = (backend, recipe) == ("transformer_engine", "delayed")
        return [
            Check("beside bf16", self._where, name, distance, _FP8_DISTANCE),
            self._resume(trial, name, _RESUME_WITH_MERGED_SCALES if merges_scales else 0.0),
        ]

    def layouts(self) -> list[Check]:
        """Each kind of parallelism on two workers, in fp32."""
        where, limit, error = f"2 x {self._accelerator}", TOLERANCES[torch.float32], self._plain["32"].layout_error
        return [
            Check(f"{name} parallelism", where, "32", partial(error, {"workers.count": 2, **layout}), limit)
            for name, layout in _LAYOUTS.items()
        ]
