"""What a job remembers of its recent steps."""

from typing import Any

import lightning.pytorch as pl

from tiercel.spec.job import JobSpec
from tiercel.training.divergence import DivergenceDetector
from tiercel.training.spikes import SpikeDetector


class Health(pl.Callback):
    """A callback only so that checkpoints carry it."""

    state_key = "Supervisor"  # its name in every checkpoint

    def __init__(self, spec: JobSpec) -> None:
        self.spikes, self.skipped_in_a_row = SpikeDetector(), 0
        self.divergence = DivergenceDetector(spec.model.vocabulary, is_shuffled=spec.data.shuffle)

    def state_dict(self) -> dict[str, Any]:
        detectors = {"spikes": self.spikes.state_dict(), "divergence": self.divergence.state_dict()}
        return {"skipped_in_a_row": self.skipped_in_a_row, **detectors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped_in_a_row = state_dict["skipped_in_a_row"]
        self.spikes.load_state_dict(state_dict["spikes"])
        self.divergence.load_state_dict(state_dict.get("divergence", {}))  # 0.2.0 had none
